"""``compile_causal_lm`` and ``load_causal_lm``. Both import transformers and Torch-TensorRT when they are called."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives import options
from trt_collectives.compiler import activation, availability, stepping
from trt_collectives.compiler.lowering import lower
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.calls import open_call
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.integrations.python import tuned_for_tracing
from trt_collectives.llm import weights
from trt_collectives.llm.kv_cache import require_memory
from trt_collectives.llm.parts import Parts
from trt_collectives.llm.programs import Program, Trace
from trt_collectives.ops.emitters import NATIVE, PLUGIN
from trt_collectives.ops.groups import Group
from trt_collectives.runtime import connection
from trt_collectives.runtime.connecting import connect
from trt_collectives.schedule import schedule_of
from trt_collectives.serving import progress
from trt_collectives.serving.building import engines_device, require_enabled, settings_with, warn_of_splits
from trt_collectives.serving.folder import loading
from trt_collectives.serving.shared_weights import CopiedVectors

if TYPE_CHECKING:
    from trt_collectives.llm.model import CompiledCausalLM


@tuned_for_tracing
def compile_causal_lm(
    model: Any,
    *,
    max_batch: int,
    max_length: int,
    group: dist.ProcessGroup | None = None,
    dtype: torch.dtype | str | None = None,
    **settings: Any,
) -> CompiledCausalLM:
    """Compiles a Hugging Face causal LM into a model with transformers' ``generate``.

    Collective over the model's groups. Our options are those of ``enable``, where ``fused_all_reduce`` is on unless it
    was given.

    Args:
        model: A checkpoint's name or folder, of which each rank reads its shard. Or a loaded model or ``PeftModel``,
            sharded or not, which keeps its values and shares its matrices with the result.
        max_batch: The most prompts in a request.
        max_length: The most tokens in a row, those of the prompt and the new ones together.
        group: The ranks that share a checkpoint. By default, all of the job's.
        dtype: What a checkpoint computes in. By default, what its config says. Quantized weights stay as they are.
        settings: Passed to ``torch_tensorrt.dynamo.compile``.
    """
    _require_transformers()
    for name, value, least in (("max_batch", max_batch, 1), ("max_length", max_length, 2)):
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    settings = settings_with(settings)
    for name in sorted(settings.keys() & {"pp_size", "tp_size", "ep_size"}):
        raise ValueError(f"{name} is not supported: a checkpoint's layers and experts are all split over group")

    from trt_collectives.llm.model import CompiledCausalLM
    from trt_collectives.llm.sources import is_checkpoint, model_from
    from trt_collectives.llm.step import adapted, step_and_layout

    if is_ours := is_checkpoint(model):
        require_enabled()
    model = model_from(model, group, dtype, engines_device(), max_length)
    with adapted(model, max_length), contextlib.ExitStack() as stack:
        require_enabled()
        device = model.device if model.device.type == "cuda" else engines_device()
        stack.enter_context(torch.cuda.device(device.index if device.type == "cuda" else -1))
        stack.enter_context(options.by_default(fused_all_reduce=True))
        stack.enter_context(progress.shown(type(model).__name__))
        stack.enter_context(stepping.building())
        chosen = options.with_defaults({})
        with open_call("compile", is_collective=chosen.verify or chosen.connect):
            step, layout = step_and_layout(model, max_batch, max_length)
            require_memory(layout, 0 if model.device == device else weights.bytes_of(model), device)
            trace = Trace(step, layout, model.device, functools.partial(_is_agreed, chosen, is_ours))
            programs = trace.prefill(), trace.decode(_why_no_kernel(settings))
            prefill = _compiled(programs[0], settings)
        decode = _compiled(programs[1], settings)

    warn_of_splits({"prefill": prefill, "decode": decode})
    peers = [connection.current().ranks[group.ranks] for group in schedule_of(prefill).groups()]
    is_together = chosen.connect and has_peers() and not activation.is_offline()
    # Placing the weights, or the attention kernel's self-test, may fail on one rank alone.
    with Rendezvous(peers if is_together else [], chosen.timeout, "compile") as rendezvous, rendezvous.long_work():
        shared = weights.gather(trace.weights, model, device)
        # Fusing the weights freed blocks, which TensorRT and NCCL cannot use while torch caches them.
        torch.cuda.empty_cache()
        parts = Parts(prefill, decode, shared, trace.layout, model.config, model.generation_config)
        vectors = None if is_ours else CopiedVectors.of(model, device)
        return CompiledCausalLM(parts, device, vectors, can_run=not activation.is_offline())


def lower_causal_lm(
    model: Any, *, max_batch: int, max_length: int, dtype: torch.dtype | None = None, **lowering: Any
) -> CompiledCausalLM:
    """The same graphs after our passes, run by PyTorch, so that the demo can generate without a GPU."""
    from trt_collectives.llm.model import CompiledCausalLM
    from trt_collectives.llm.sources import is_checkpoint, model_from
    from trt_collectives.llm.step import adapted, step_and_layout

    is_agreed = functools.partial(_is_agreed, options.with_defaults(lowering), is_checkpoint(model))
    model = model_from(model, None, dtype, torch.device("cpu"), max_length)
    with adapted(model, max_length):
        trace = Trace(*step_and_layout(model, max_batch, max_length), model.device, is_agreed)
        programs = trace.prefill(), trace.decode("it is not compiled")
        prefill, decode = (stepping.with_own_engines(lower(each.exported, **lowering)) for each in programs)
    for module in (prefill, decode):
        # Drop size assertions, as an engine does. To settle strides, torch may assert more than one token.
        for check in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            module.graph.erase_node(check)
        module.recompile()
    shared = weights.gather(trace.weights, model, model.device)
    parts = Parts(prefill, decode, shared, trace.layout, model.config, model.generation_config)
    return CompiledCausalLM(parts, model.device)


def load_causal_lm(
    folder: str | os.PathLike[str], *, groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None
) -> CompiledCausalLM:
    """Loads this rank's part of what ``save`` wrote, and connects it. Collective over the model's groups.

    Args:
        folder: As it was given to ``save``.
        groups: Moves the model to other ranks, as in ``connect``.
    """
    _require_transformers()
    require_enabled()

    from trt_collectives.llm.files import opened
    from trt_collectives.llm.model import CompiledCausalLM

    device = engines_device()
    with loading(folder, groups or {}, opened) as saved:
        require_memory(saved.layout, saved.weight_bytes(), device)
        model = CompiledCausalLM(saved.parts(device), device, can_run=not activation.is_offline())
    if has_peers() and not activation.is_offline():
        connect(model, groups=groups)
    return model


def _compiled(program: Program, settings: Mapping[str, Any]) -> fx.GraphModule:
    import torch_tensorrt

    module = torch_tensorrt.dynamo.compile(program.exported, arg_inputs=program.input_specs(), **settings)
    return stepping.with_own_engines(module)


def _is_agreed(chosen: options.Options, is_ours: bool, groups: Sequence[Group], proposal: Any) -> bool:
    """As for the pass ``merge_reductions``. A model that we have sharded is known to be alike on all ranks."""
    if is_ours or not (chosen.verify and has_peers()):
        return is_ours if chosen.merge_reductions is None else chosen.merge_reductions
    peers = connection.in_this_world().ranks.of(groups).values()
    with Rendezvous(peers, chosen.timeout, "compile") as rendezvous:
        own = proposal if chosen.merge_reductions is not False else None
        return (
            rendezvous.all_reduce("partial sums", own, lambda x: x[0] if all(y == x[0] for y in x) else None)
            is not None
        )


def _why_no_kernel(settings: Mapping[str, Any]) -> str | None:
    chosen = options.with_defaults({})
    if not chosen.attention_kernel:
        return "attention_kernel is off"
    if chosen.backend == NATIVE.name:
        return "backend='native' uses no plugins"
    return "it is a dry run" if settings.get("dryrun") else availability.why_unavailable(PLUGIN)


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("generation needs transformers; install trt_collectives with the extra `transformers`")
