"""What ``compile_causal_lm``'s engines launch and move, from TensorRT-RTX's real builder with no GPU.

That builder takes no plugins. So the network is cut at each: its inputs become outputs of the network, and its results
become inputs. The builder then plans all that lies between the plugins, and cannot fuse across one.
"""

import contextlib
import functools
import logging
import math
import re
import types
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.layers import TRT_DTYPES, trt
from tests.support.plan_text import Launch, Operand, Program, programs_in
from tests.support.programs import fake_world
from trt_collectives.graph.assumptions import expression_of
from trt_collectives.graph.shapes import tensor_of, value_of
from trt_collectives.graph.sites import Site
from trt_collectives.integrations import patches
from trt_collectives.ops.attention import DECODE_ATTENTION, DecodeAttention
from trt_collectives.runtime import attention

_LAYER = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# The family, the ranks, and the widths of a layer.
MODELS = {
    "Qwen3-8B": ("qwen3", 2, dict(zip(_LAYER, (4096, 12288, 32, 8, 128), strict=True))),
    "Llama 70B": ("llama", 8, dict(zip(_LAYER, (8192, 28672, 64, 8, 128), strict=True))),
    "SmolLM2-135M": ("llama", 3, dict(zip(_LAYER, (576, 1536, 9, 3, 64), strict=True))),
}


@dataclass
class Plan:
    """One profile of one engine."""

    launches: list
    waits: int
    # Of the whole engine, with the scratch.
    activation_bytes: int
    scratch_bytes: int

    def bytes_moved(self, batch, positions):
        """Of decode: each launch reads or writes each of its tensors once. The exceptions are in ``_moved``."""
        return sum(_moved(launch, x, batch, positions) for launch in self.launches for x in launch.operands)


@dataclass
class _Cuts:
    """One network's plugins, for each profile."""

    launches: list = field(default_factory=list)
    # Of the tensors at the cuts and of the workspaces, which are activations that the builder does not count.
    bytes: list = field(default_factory=list)


def random_model(name, layers, dtype=torch.bfloat16, **changes):
    """In a world of the model's ranks. Its weights are never written, so they take memory only when they are read."""
    family, _, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(
        family, **{"vocab_size": 256, **sizes, **changes}, num_hidden_layers=layers
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    causal_lms.shard(model, torch.device("cpu"))
    return model.to_empty(device="cpu").eval()


def plans_of(name, layers, *, max_batch, max_length, backend="plugin", dtype=torch.bfloat16, **changes):
    """The model's weights on this rank, and the plans of prefill and of decode, each for every profile."""
    with fake_world(MODELS[name][1]):
        model = random_model(name, layers, dtype, **changes)
        # The cuts hide that each piece needs the last, so the builder would run them side by side.
        streams = {"max_aux_streams": 0} if backend == "plugin" else {}
        with reading_plans(backend=backend) as plans:
            trt_collectives.compile_causal_lm(model, max_batch=max_batch, max_length=max_length, **streams)
        return causal_lms.shard_bytes(model), *plans


@contextlib.contextmanager
def reading_plans(**options):
    """Yields a list that afterwards has a list of ``Plan`` for each engine that was built inside."""
    plans, cuts, activations, current = [], [], [], types.SimpleNamespace()

    def construct(stock, interpreter):
        current.interpreter = interpreter
        profiles = len(interpreter.optimization_profiles or [None])
        cuts.append(_Cuts([[] for _ in range(profiles)], [0] * profiles))
        activations.append([])
        return stock(interpreter)

    def hear(record):
        activations[-1].extend(map(int, re.findall(r"Total Activation Memory: (\d+)", record.getMessage())))
        # What only a plugin reads is unused once that is cut out.
        return record.levelno > logging.INFO and "unused" not in record.getMessage().lower()

    def add_plugin(network, inputs, _shape_inputs, _plugin):
        return _cut(current.interpreter, inputs, cuts[-1])

    log = logging.getLogger("torch_tensorrt [TensorRT Conversion Context]")
    with (
        mock.patch.object(trt.INetworkDefinition, "add_plugin_v3", add_plugin, create=True),
        trt_collectives.offline((8, 9), **options) as build,
        patches.CONSTRUCT_NETWORK.wrapped(construct),
        mock.patch.multiple(log, filters=[lambda record: not activations or hear(record)], isEnabledFor=lambda _: True),
    ):
        yield plans
    for engine, cut, sizes in zip(build.engines, cuts, activations, strict=True):
        programs = programs_in(engine.plan)
        if len(cut.launches) == 1:
            # The builder may cut a network into several, as at a convolution.
            launches, waits, scratch = zip(*programs, strict=True)
            programs = [Program([x for each in launches for x in each], sum(waits), max(scratch))]
        profiles = zip(programs, cut.launches, cut.bytes, sizes, strict=True)
        plans.append([])
        for own, ours, more, size in profiles:
            plans[-1].append(Plan([*own.launches, *ours], own.waits, size + more, own.scratch_bytes))


def _moved(launch, operand, batch, positions):
    if operand.name == "visible cache":
        return operand.bytes(batch) * positions
    is_large = operand.name.startswith(("weight_", "caches_", "output")) and len(operand.sizes) >= 2
    if is_large and {"Gath", "Scat"} & set(launch.fused):
        # A row of an embedding, or a position of a cache, for each token.
        return operand.bytes(batch) // operand.sizes[-2] * (batch if len(operand.sizes) == 2 else 1)
    return operand.bytes(batch)


def _cut(interpreter, inputs, cuts):
    network, node = interpreter.ctx.net, interpreter.ctx.current_node
    results = [value_of(node)] if node.target is DECODE_ATTENTION else value_of(node)
    profiles = interpreter.optimization_profiles or [None]
    symbols = list(map(functools.partial(_symbols_in, interpreter), profiles))
    for tensor in inputs:
        if not (tensor.is_network_input or tensor.is_network_output or _is_constant(network, tensor)):
            network.mark_output(tensor)
    outputs = []
    for index, value in enumerate(results):
        shapes = [[_shape(value, values) for values in three] for three in symbols]
        sizes = [
            size[0] if len(set(size)) == 1 else -1 for size in zip(*(x for three in shapes for x in three), strict=True)
        ]
        outputs.append(network.add_input(f"{node.name}_{index}", TRT_DTYPES[value.dtype], sizes))
        for profile, three in zip(profiles, shapes, strict=True):
            if -1 in sizes:
                profile.set_shape(outputs[-1].name, *three)
    for index, (_, _, greatest) in enumerate(symbols):
        launches, size = _plugins_launches(node, results, greatest)
        cuts.launches[index] += launches
        cuts.bytes[index] = max(cuts.bytes[index], size)
    return types.SimpleNamespace(type=trt.LayerType.PLUGIN_V3, num_outputs=len(outputs), get_output=outputs.__getitem__)


def _is_constant(network, tensor):
    layers = map(network.get_layer, range(network.num_layers))
    return any(layer.type == trt.LayerType.CONSTANT and layer.get_output(0).name == tensor.name for layer in layers)


def _symbols_in(interpreter, profile):
    """The least, the usual and the greatest value of each dynamic size."""
    values = [{}, {}, {}]
    for node in interpreter.module.graph.find_nodes(op="placeholder"):
        symbolic = {dim: x for dim, x in enumerate(tensor_of(node).shape) if isinstance(x, torch.SymInt)}
        if symbolic and node.target in interpreter._input_names:
            for known, shape in zip(values, profile.get_shape(node.target), strict=True):
                known.update({expression_of(size): shape[dim] for dim, size in symbolic.items()})
    return values


def _shape(value, symbols):
    return tuple(int(expression_of(size).subs(symbols)) for size in value.shape)


def _plugins_launches(node, results, symbols):
    """And the bytes that are alive at the plugin. tests/engine checks these counts on the fakes."""
    values = [*filter(lambda x: x is not None, map(tensor_of, node.all_input_nodes)), *results]
    operands = [
        Operand("", tuple(x if isinstance(x, int) else None for x in value.shape), value.itemsize) for value in values
    ]
    alive = sum(math.prod(_shape(value, symbols)) * value.itemsize for value in values)
    if node.target is not DECODE_ATTENTION:
        site = Site.of(node)
        size = math.prod(_shape(results[0], symbols)) * results[0].itemsize
        is_one = site.call.strategy == "fused" and size <= trt_collectives.Options().fused_all_reduce_max_bytes
        epilogue = [Launch("Collective", "epilogue")] * (bool(site.call.epilogue) and not is_one)
        return [Launch("Collective", f"{site.call.kind} {site.call.epilogue.name}", tuple(operands)), *epilogue], alive
    call, batch = DecodeAttention.from_json(node.args[1]), _shape(results[0], symbols)[0]
    workspace = attention.workspace_bytes(vars(call), results[0].dtype, batch)
    visible = Operand("visible cache", (None, call.kv_heads, call.head_dim + call.v_head_dim), results[0].itemsize)
    # At worst all of it is written and read.
    partial_results = [Operand("workspace", (None, workspace // batch), 1)] * 2
    return [Launch("DecodeAttention", "attention", (*operands, visible, *partial_results))], alive + workspace


class Growth(NamedTuple):
    """The first profile's plans of a model with one layer and of one with two."""

    one: Plan
    two: Plan

    def of(self, measure):
        return measure(self.two) - measure(self.one)

    def launches(self):
        """Those of a layer, by name."""
        one, two = (Counter((x.kind, x.short_name, x.is_copy) for x in plan.launches) for plan in self)
        two.subtract(one)
        return two

    def copies(self):
        return self.of(lambda plan: sum(launch.is_copy for launch in plan.launches))


class Layer(NamedTuple):
    """What one more layer adds to a model, on one rank."""

    weight_bytes: int
    # Of one position of one row.
    cache_bytes: int
    prefill: Growth
    decode: Growth

    def least_bytes(self, batch, positions):
        """That a decoded token can move: the weights and the visible cache, each read once."""
        return self.weight_bytes + batch * positions * self.cache_bytes

    def bytes_moved(self, batch, positions):
        return self.decode.of(lambda plan: plan.bytes_moved(batch, positions))


def layer_of(name, dtype=torch.bfloat16, **arguments):
    (light, *one), (heavy, *two) = (plans_of(name, layers, dtype=dtype, **arguments) for layers in (1, 2))
    _, ranks, sizes = MODELS[name]
    cache_bytes = 2 * sizes["num_key_value_heads"] // ranks * sizes["head_dim"] * dtype.itemsize
    return Layer(heavy - light, cache_bytes, *(Growth(a[0], b[0]) for a, b in zip(one, two, strict=True)))
