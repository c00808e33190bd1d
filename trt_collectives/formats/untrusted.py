"""Reads a program from a ``.pt2`` file without running code from it.

``torch.export.load`` unpickles constants and example inputs, evaluates sizes and guards, imports the classes of inputs,
and pastes names into Python source. Here what is not needed is dropped, and each text that remains is checked first.
"""

import ast
import io
import json
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.formats import archives
from trt_collectives.graph import plain
from trt_collectives.integrations.torch import serialization
from trt_collectives.integrations.torch_tensorrt import ENGINE_IN_A_PICKLE

_CONTROL_FLOW = """
    cond while_loop map_impl scan associative_scan invoke_subgraph flex_attention hints_wrapper with_effects
    wrap_with_set_grad_enabled wrap_with_autocast auto_functionalized auto_functionalized_v2
"""
_FUNCTIONS_OF_SIZES = """
    Symbol Integer Rational Float Add Mul Pow Max Min Abs floor ceiling Mod And Or Not Equality Unequality GreaterThan
    LessThan StrictGreaterThan StrictLessThan Piecewise ExprCondPair FloorDiv ModularIndexing Where PythonMod CleanDiv
    CeilToInt FloorToInt CeilDiv LShift RShift PowByNatural FloatPow FloatTrueDiv IntTrueDiv TruncToFloat TruncToInt
    IsNonOverlappingAndDenseIndicator RoundToInt RoundDecimal ToFloat Identity OpaqueUnaryFn_sqrt
    BitwiseFn_bitwise_and BitwiseFn_bitwise_or true false oo int_oo nan
"""
_PATHS = "parameter_name buffer_name tensor_constant_name custom_obj_name"
# The keys whose texts are only ever data.
_FREE_TEXTS = "as_string as_strings class_fqn torch_version stack_trace nn_module_stack torch_fn custom"


class SavedEngine(serialization.Opaque):
    """An engine that was not loaded. Its state is that of Torch-TensorRT's, whose settings stay pickled."""

    def __init__(self, fields: list[str]) -> None:
        self._fields = fields

    def __getstate__(self) -> tuple[list[str]]:
        return (self._fields,)


def read_program(path: Path, *, with_engines: bool = False) -> ExportedProgram:
    """The program takes its inputs in a row, returns a tuple, and has none of torch's guards on sizes.

    Constants other than tensors are mere stand-ins, unless ``with_engines`` asks for each to be a ``SavedEngine``.
    """
    with archives.opened(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}

        def read(name: str) -> bytes:
            if name not in members:
                raise ValueError(f"{path} has no {name}")
            return archive.read(members[name])

        def values(kind: str) -> dict[str, Any]:
            entries = json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"]
            _checked(list(entries), "parameter_name")
            return {name: value(f"data/{kind}/{each['path_name']}", each) for name, each in entries.items()}

        def value(name: str, entry: Any) -> Any:
            if not entry["use_pickle"]:
                return serialization.tensor_from(read(name), entry)
            if "_obj_" not in name:
                return _pickled_tensor(read(name))
            return _EngineUnpickler(io.BytesIO(read(name))).load() if with_engines else serialization.Opaque()

        try:
            program = _checked(_without_calling_convention(json.loads(read("models/model.json"))))
            return serialization.program_from(program, values("weights"), values("constants"))
        except (pickle.UnpicklingError, _Refused) as error:
            raise ValueError(f"{path} holds what could run code: {error}; save the model again") from error


class _Refused(Exception):
    pass


class _EngineUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ENGINE_IN_A_PICKLE:
            raise _Refused(f"an engine's pickle names {module}.{name}")
        # A new function, since a pickle can set the attributes of what it is given.
        return lambda fields: SavedEngine(fields)


def _pickled_tensor(content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), weights_only=True)
    except pickle.UnpicklingError:
        raise _Refused("a weight's pickle is more than a tensor") from None


def _without_calling_convention(program: dict[str, Any]) -> dict[str, Any]:
    module = program["graph_module"]
    inputs, outputs = module["signature"]["input_specs"], module["signature"]["output_specs"]
    counts = (
        sum(bool(each.keys() & {"user_input", "constant_input"}) for each in inputs),
        sum("user_output" in each for each in outputs),
    )
    calls = [{"fqn": "", "signature": {"inputs": [], "outputs": [], "in_spec": counts[0], "out_spec": counts[1]}}]
    module = module | {"module_call_graph": calls, "treespec_namedtuple_fields": {}}
    return program | {"graph_module": module, "guards_code": []}


def _checked(value: Any, key: str = "") -> Any:
    """A text under a key that is not known here must be one word."""
    if isinstance(value, list):
        return [_checked(each, key) for each in value]
    if isinstance(value, dict):
        # Of a node's notes, only those that are plain data stay. A tensor may be called metadata too.
        are_notes = key == "metadata" and all(isinstance(each, str) for each in value.values())
        names = [name for name in value if not are_notes or name in _FREE_TEXTS.split()]
        return {_checked(name): _checked(value[name], name) for name in names}
    if isinstance(value, str) and not _CHECKS.get(key, _is_word)(value):
        raise _Refused(f"its graph has the {key or 'key'} {value!r}")
    return value


def _is_word(text: str) -> bool:
    return re.fullmatch(r"-?\w*", text) is not None


def _is_operator(name: str) -> bool:
    space, _, rest = name.rpartition(".")
    if space == "torch.ops.higher_order":
        return rest in _CONTROL_FLOW.split()
    if space in ("_operator", "math", "torch"):
        plain.function_named(rest.removeprefix("_"))
        return True
    return name.startswith("torch.ops.") and bool(plain.function_named(name.removeprefix("torch.ops.")))


def _is_size(text: str) -> bool:
    """The text is sympy's ``srepr``. Only a symbol or a float may have a text in it, which others would evaluate."""

    def is_harmless(node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(name))], keywords):
                is_plain = re.fullmatch(r"\w+|-?[\d.]+(e[+-]?\d+)?", name) is not None
                return is_plain and all(is_harmless(each.value) for each in keywords)
            case ast.Call(ast.Name() as function, arguments, []):
                return all(map(is_harmless, [function, *arguments]))
            case ast.Name(name):
                return name in _FUNCTIONS_OF_SIZES.split()
            case ast.UnaryOp(operand=operand):
                return is_harmless(operand)
        return isinstance(node, ast.Constant) and isinstance(node.value, int | float)

    try:
        return "\n" not in text and is_harmless(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


_CHECKS: dict[str, Callable[[str], bool]] = {
    "target": _is_operator,
    "as_operator": _is_operator,
    "expr_str": _is_size,
    **dict.fromkeys(_PATHS.split(), plain.is_plain_path),
    **dict.fromkeys(_FREE_TEXTS.split(), lambda _: True),
}
