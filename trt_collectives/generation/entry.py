"""``compile_causal_lm`` and ``load_causal_lm``. They import transformers and Torch-TensorRT when they are called."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.export import ExportedProgram

from trt_collectives import options
from trt_collectives.capture import data_dependence
from trt_collectives.capture.program import export
from trt_collectives.connecting import connect
from trt_collectives.engine import stepping
from trt_collectives.engine.activation import enable
from trt_collectives.generation import progress
from trt_collectives.generation.layout import Layout
from trt_collectives.lowering import lower
from trt_collectives.peers import compile_call

if TYPE_CHECKING:
    from trt_collectives.generation.model import CompiledCausalLM


def compile_causal_lm(model: Any, *, max_batch: int, max_length: int, **settings: Any) -> CompiledCausalLM:
    """Compiles a Hugging Face causal LM, sharded or not, into a model with transformers' own ``generate``.

    ``max_length`` counts the prompt and the new tokens together. ``settings`` go to Torch-TensorRT; our own options
    are those of ``enable``. Collective over the model's groups. The model is left as it was.
    """
    _require_transformers()
    for name, value, least in (("max_batch", max_batch, 1), ("max_length", max_length, 2)):
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    for field in dataclasses.fields(options.Options):
        if field.name in settings:
            raise TypeError(f"{field.name} is not a setting of Torch-TensorRT; pass it to trt_collectives.enable")

    from trt_collectives.generation.model import CompiledCausalLM
    from trt_collectives.generation.step import adapted

    with adapted(model, max_length):
        _require_enabled()
        import torch_tensorrt

        device = model.device if model.device.type == "cuda" else _engines_device()
        with (
            torch.cuda.device(device.index if device.type == "cuda" else -1),
            progress.shown(type(model).__name__),
            compile_call.compiling(options.with_defaults({})),
        ):
            program, layout = _exported(model, max_batch, max_length)
            settings = {"min_block_size": 1, **settings}
            with stepping.building_for_single_tokens():
                compiled = torch_tensorrt.dynamo.compile(program, arg_inputs=layout.input_specs(), **settings)
    return CompiledCausalLM(compiled, layout, model.config, model.generation_config, device)


def lower_causal_lm(model: Any, *, max_batch: int, max_length: int, **lowering: Any) -> CompiledCausalLM:
    """The same graph after our passes, run by PyTorch. It is how the demo generates without a GPU."""
    from trt_collectives.generation.model import CompiledCausalLM
    from trt_collectives.generation.step import adapted

    with adapted(model, max_length):
        program, layout = _exported(model, max_batch, max_length)
    step = lower(program, **lowering)
    # As an engine does. To settle strides, torch may assert that there is more than one token.
    for check in step.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        step.graph.erase_node(check)
    step.recompile()
    return CompiledCausalLM(step, layout, model.config, model.generation_config, model.device)


def load_causal_lm(
    folder: str | os.PathLike[str], *, groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None
) -> CompiledCausalLM:
    """Loads this rank's part of what ``save`` wrote, and connects it. ``groups`` are as in ``connect``."""
    _require_transformers()
    _require_enabled()

    from trt_collectives.generation import files
    from trt_collectives.generation.model import CompiledCausalLM

    step, layout, config, generation_config = files.load(folder, groups or {})
    if dist.is_initialized():
        connect(step, groups=groups)
    return CompiledCausalLM(step, layout, config, generation_config, _engines_device())


def _engines_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _exported(model: Any, max_batch: int, max_length: int) -> tuple[ExportedProgram, Layout]:
    from trt_collectives.generation.step import step_and_layout

    step, layout = step_and_layout(model, max_batch, max_length)
    examples, dynamic_shapes = layout.examples(model.device)
    with data_dependence.explained():
        return export(step, examples, dynamic_shapes=dynamic_shapes), layout


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("generation needs transformers; install trt_collectives with the extra `transformers`")


def _require_enabled() -> None:
    if options.enabled() is None:
        enable()
