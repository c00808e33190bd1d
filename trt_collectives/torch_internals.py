"""Every private name of torch that the package uses, apart from the names of operators."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar, cast
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import fx
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import _dump_fr_trace, _resolve_process_group  # type: ignore[attr-defined]
from torch._compile import _disable_dynamo
from torch._export.verifier import TrainingIRVerifier as TrainingIRVerifier
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import distributed_c10d
from torch.export import ExportedProgram
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Function = TypeVar("Function", bound=Callable[..., Any])
tensor_metadata = _extract_tensor_metadata

# What ``tensor.item()`` decomposes to.
ITEM = torch.ops.aten._local_scalar_dense.default
# What a trace raises when it needs the values in a tensor.
DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


def default_store() -> Store:
    return distributed_c10d._get_default_store()


def collectives_issued() -> int:
    """On the default group, by ``torch.distributed``. Always 0 on a backend that does not count them."""
    world: Any = default_group()
    if world._get_backend_name() == "gloo":
        # Its sequence number includes sends and receives, in which ranks differ. Its flight recorder leaves them out.
        recorded = pickle.loads(_dump_fr_trace(includeStackTraces=False)).get("entries", [])
        counts = [entry["collective_seq_id"] for entry in recorded if entry["process_group"][0] == world.group_name]
        may_have_forgotten = bool(recorded) and recorded[0]["record_id"] > 0
        if counts or not may_have_forgotten:
            return int(counts[-1]) if counts else 0
    with contextlib.suppress(RuntimeError):
        return int(world._get_sequence_number_for_group())
    return 0


def default_group() -> dist.ProcessGroup:
    return distributed_c10d._get_default_group()


def nccl_communicator_of_world() -> int | None:
    """Its address on the current device; 0 if torch has not made it yet, and None if NCCL is not the backend."""
    world = default_group()
    backend: Any = world._get_backend(torch.device("cuda")) if "cuda" in device_types(world) else None
    return int(backend._comm_ptr()) if hasattr(backend, "_comm_ptr") else None


def process_groups() -> Mapping[dist.ProcessGroup, Mapping[int, int]]:
    """This rank's live groups in the order of their creation, each with its global ranks as keys."""
    world = distributed_c10d._world
    return {group: ranks for group, ranks in world.pg_group_ranks.items() if group in world.pg_map}


def process_group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(cast(Any, name))


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def unwrap_script_object(value: Any) -> Any:
    return getattr(value, "real_obj", value)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def qualified_name(op: OpOverload) -> str:
    """Such as ``aten::add``, without the overload."""
    return op._schema.name


def calling_convention(graph: fx.Graph) -> fx.graph.CodeGen:
    return copy.copy(graph._codegen)


def recompile_now(module: fx.GraphModule) -> None:
    """Under ``torch.compile``, ``recompile`` alone leaves that to the first call, which then calls the module again."""
    module.recompile()
    _LazyGraphModule.force_recompile(module)


def size_bounds(size: int | torch.SymInt) -> tuple[int, int | None]:
    """The least and greatest value of a size, without a guard. None means unbounded."""
    if isinstance(size, int):
        return size, size
    bounds = cast(Any, size.node.shape_env).bound_sympy(size.node.expr)
    lower, upper = bounds.lower, bounds.upper
    return max(int(lower), 0) if lower.is_Integer else 0, int(upper) if upper.is_Integer else None


def exclude_zero(symbol: torch.SymInt) -> None:
    """Narrows a size's range, with no guard."""
    ranges = cast(Any, symbol.node.shape_env).var_to_range
    ranges[symbol.node.expr] &= ValueRanges(1, int_oo)


def limit_count(symbol: torch.SymInt, greatest: int) -> None:
    """Gives a count that comes from the data its range, with no guard. It replaces any that the model has claimed."""
    cast(Any, symbol.node.shape_env).var_to_range[symbol.node.expr] = ValueRanges(0, greatest)


def unbacked_symbols(values: Any) -> set[Any]:
    """The integers that come from the data, among the values and in the shapes of their tensors."""
    return set(free_unbacked_symbols(_symbolic_sizes(values)))


def ranges_from_data(values: Any) -> dict[Any, Any]:
    """The range of each of those, as an ``ExportedProgram`` holds it."""
    sizes = _symbolic_sizes(values)
    return {each: size.node.shape_env.var_to_range[each] for size in sizes for each in free_unbacked_symbols(size)}


def _symbolic_sizes(values: Any) -> list[Any]:
    sizes = [size for x in tree_leaves(values) for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    return [size for size in sizes if isinstance(size, torch.SymInt | torch.SymBool)]


def least_value(expression: Any, ranges: Mapping[Any, tuple[int, int | None]]) -> Any:
    """A lower bound, from the least and greatest value of each symbol. None means unbounded."""
    known = {
        symbol: ValueRanges(low, int_oo if high is None else max(low, high)) for symbol, (low, high) in ranges.items()
    }
    return bound_sympy(expression, known).lower


def guards_of(shape_env: Any) -> list[Any]:
    """Each condition that a trace relied on."""
    deferred = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
    return [each.expr for each in (*shape_env.guards, *deferred)]


def watching_guards(watch: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[object]:
    """Calls ``watch(shape_env, condition)`` for each new guard, on the stack that asked for it."""
    stock = ShapeEnv._log_guard

    def log_guard(shape_env: Any, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        if "suppressed" not in prefix:
            watch(shape_env, guard)
        stock(shape_env, prefix, guard, *args, **kwargs)

    return mock.patch.object(ShapeEnv, "_log_guard", log_guard)


def saved_guards(program: ExportedProgram, texts: Mapping[str, str]) -> list[str]:
    """A program's guards on sizes. ``texts`` has the Python for each input: ``L['batch']['ids']`` is ``batch_ids``."""

    def text_of(path: re.Match[str]) -> str:
        return texts.get("_".join(re.findall(r"\w+", path[1])).lower(), path[0])

    named = [re.sub(r"\bL((?:\[[^]]+])+)", text_of, guard) for guard in program._guards_code]
    return [guard.replace(".size()", ".shape") for guard in named if ".stride()" not in guard and "L[" not in guard]


def as_python(expression: Any, texts: Mapping[Any, str]) -> str:
    """``texts`` has the Python for each symbol."""

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return texts[symbol]

    return str(Printer().doprint(expression))


def is_known_multiple(size: torch.SymInt, factor: int) -> bool:
    """Whether that follows from the size's expression or from a check that the model has made."""
    remainder: Any = (size % factor).node
    return bool(remainder.expr == 0 or remainder.expr in remainder.shape_env.divisible)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that a size had in the example inputs."""
    return size if isinstance(size, int) else cast(int | None, size.node.hint)


@contextlib.contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        yield


def is_tracing() -> bool:
    """Whether this thread's ops are being recorded and not run."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None or is_fx_symbolic_tracing()


def hidden_from_dynamo(function: Function) -> Function:
    """Like ``torch.compiler.disable``, but it does not import Dynamo until it is called."""
    return cast(Function, _disable_dynamo(function))


def overruling_recompile_limit(goes_on: Callable[[str], bool]) -> contextlib.AbstractContextManager[object]:
    """``goes_on`` is asked, with the name of the limit, whenever ``torch.compile`` would give up on a function."""
    from torch._dynamo import convert_frame

    stock = cast(Any, convert_frame).exceeds_recompile_limit

    def exceeds(*args: Any) -> tuple[bool, str]:
        is_exceeded, limit = stock(*args)
        return is_exceeded and not goes_on(limit), limit

    return mock.patch.object(convert_frame, "exceeds_recompile_limit", exceeds)


def around_compiling_a_frame(
    context: Callable[[CodeType], contextlib.AbstractContextManager[object]],
) -> contextlib.AbstractContextManager[object]:
    """When no graph fits a call, ``torch.compile`` does its work in a context, which is given the function's code."""
    from torch._dynamo.convert_frame import CatchErrorsWrapper

    stock = CatchErrorsWrapper.__call__

    def compile_frame(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        with context(frame.f_code):
            return stock(wrapper, frame, *args, **kwargs)

    return mock.patch.object(CatchErrorsWrapper, "__call__", compile_frame)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Ops run as they are, even while ``torch.compile`` is tracing with fake tensors."""
    with _disable_current_modes(), torch.no_grad():
        yield


@contextlib.contextmanager
def renaming_outputs_of(program: ExportedProgram) -> Iterator[None]:
    """Keeps the program's signature in step while nodes of its graph are replaced."""
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        yield


def local_tensor(distributed: Any) -> torch.Tensor:
    return cast(torch.Tensor, distributed._local_tensor)


def with_local_tensor(distributed: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor laid out like ``distributed``."""
    return cast(torch.Tensor, type(distributed)(local, distributed._spec, requires_grad=False))


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, module.__dict__]


def around_calls(
    module: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> contextlib.AbstractContextManager[None]:
    """Runs each call of the module, hooks included, in a context. While exporting, no hook runs after an exception."""

    def in_context(call: Callable[[], Any]) -> Any:
        with context():
            return call()

    return wrapping_calls(module, in_context)


def without_exports_watch_of_buffers() -> contextlib.AbstractContextManager[object]:
    """Export notes each assignment to a buffer, to append a copy to its graph."""
    return mock.patch.object(torch.nn.modules.module, "_global_buffer_registration_hooks", {})


@contextlib.contextmanager
def wrapping_calls(module: torch.nn.Module, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Each call of the module goes to ``wrapper``, which gets a function that makes it."""
    outer = vars(module).get("_call_impl")
    call: Callable[..., Any] = module._call_impl
    vars(module)["_call_impl"] = lambda *args, **kwargs: wrapper(functools.partial(call, *args, **kwargs))
    try:
        yield
    finally:
        del vars(module)["_call_impl"]
        if outer is not None:
            vars(module)["_call_impl"] = outer


def composite_decompositions(needed: Callable[..., bool]) -> dict[Any, Callable[..., Any]]:
    """A table that decomposes a composite op, such as ``linear``, only for arguments that need it."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    def if_needed(decompose: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: decompose(*args, **kwargs) if needed(args, kwargs) else NotImplemented

    return {op: if_needed(_get_decomp_for_cia(op)) for op in _collect_all_valid_cia_ops()}


def remembering_placements() -> contextlib.AbstractContextManager[object]:
    """For one trace. DTensor finds the rule for ``linear`` by trying each placement, and caches nothing while tracing.

    With dynamic shapes that is half of a trace's time, though each layer of a model asks the same questions.
    """
    from torch.distributed.tensor._decompositions import DecompShardingStrategy
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    stock, answers = DecompShardingStrategy._propagate_through_decomp, dict[object, Any]()

    def propagate(strategy: Any, schema: Any, placements: Any, mesh: Any) -> Any:
        arguments, structure = tree_flatten((schema.args_schema, schema.kwargs_schema))
        if any(isinstance(each, torch.Tensor) for each in arguments):
            return stock(strategy, schema, placements, mesh)
        # A symbolic size has no hash, but its text names it.
        texts = [repr(each.tensor_meta if isinstance(each, DTensorSpec) else each) for each in arguments]
        if (key := (schema.op, structure, *texts, *placements, mesh.device_type)) not in answers:
            try:
                answers[key] = stock(strategy, schema, placements, mesh)
            except RuntimeError as refusal:
                # The exception itself would keep the whole stack alive, and so the model.
                answers[key] = str(refusal)
        if isinstance(answers[key], str):
            raise RuntimeError(answers[key])
        return answers[key]

    return mock.patch.object(DecompShardingStrategy, "_propagate_through_decomp", propagate)


def is_erased(node: fx.Node) -> bool:
    return bool(node._erased)


def is_higher_order(op: object) -> bool:
    return isinstance(op, HigherOrderOperator)


def version_of(tensor: torch.Tensor) -> int:
    """Each write raises it."""
    return tensor._version


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.untyped_storage()._cdata == second.untyped_storage()._cdata)


def size_oblivious() -> contextlib.AbstractContextManager[object]:
    """In it, a trace does not assume that a dynamic size is more than 1."""
    return cast(contextlib.AbstractContextManager[object], cast(Any, _config).patch(backed_size_oblivious=True))


def first_op_of(call: Callable[[], object]) -> tuple[OpOverload, dict[str, Any]]:
    """The first operator that a call dispatches, and its arguments by name. The call ends there, before it runs."""

    class Reached(Exception):
        pass

    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace == "prim":
                return op(*args)
            names = [argument.name for argument in op._schema.arguments]
            raise Reached(op, dict(zip(names, args, strict=False)) | (kwargs or {}))

    try:
        with torch._C.DisableTorchFunction(), cast(Any, Stop)():
            call()
    except Reached as reached:
        return reached.args[0], reached.args[1]
    raise AssertionError("the call dispatched no operator")


@contextlib.contextmanager
def seeing_untraced_ops(see: Callable[[OpOverload], None]) -> Iterator[None]:
    """Reports the ops that reach a traced tensor itself. All do on a thread that lacks the trace's modes."""

    def reporting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(owner: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
            if op.namespace != "prim" and op not in FunctionalTensor.metadata_fns:
                see(op)
            return stock(owner, op, *args, **kwargs)

        return dispatch

    name = "__torch_dispatch__"
    with (
        mock.patch.object(FakeTensor, name, classmethod(reporting(vars(FakeTensor)[name].__func__))),
        mock.patch.object(FunctionalTensor, name, reporting(vars(FunctionalTensor)[name])),
    ):
        yield


def seeing_c10d_calls(see: Callable[[str], None]) -> contextlib.AbstractContextManager[object]:
    """Reports each function of ``torch.distributed`` by name, as it begins by finding that this rank is a member."""
    is_outsider = distributed_c10d._rank_not_in_group

    def reporting(group: Any) -> bool:
        if is_outsider(group):
            return True
        see(sys._getframe(1).f_code.co_name)
        return False

    return mock.patch.object(distributed_c10d, "_rank_not_in_group", reporting)


@contextlib.contextmanager
def allowing_autograd_collectives() -> Iterator[None]:
    """``torch.distributed.nn.functional`` refuses any trace, though it only wraps calls of ``torch.distributed``."""
    from torch.distributed.nn import functional

    # For gloo, torch spells this one as scatters.
    def all_to_all(group: Any, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dist.all_to_all(outputs, list(inputs), group=group)
        return tuple(outputs)

    with (
        mock.patch.object(functional, "_not_supported_under_compile", lambda *_, **__: None),
        mock.patch.object(functional._AlltoAll, "apply", all_to_all),
    ):
        yield


def enclosing_batch() -> object | None:
    """Stands for the call of ``batch_isend_irecv`` that this thread is in, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is dist.batch_isend_irecv.__code__), None)


def batches_without_coalescing(work_for: Callable[[object], object]) -> contextlib.AbstractContextManager[object]:
    """Under NCCL, ``batch_isend_irecv`` returns the backend's work for the batch. In this, it returns ours."""
    stock = distributed_c10d._coalescing_manager

    def manager(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[object]:
        if (batch := enclosing_batch()) is None:
            return stock(*args, **kwargs)
        return contextlib.nullcontext(SimpleNamespace(works=[work_for(batch)]))

    return mock.patch.object(distributed_c10d, "_coalescing_manager", manager)


def is_in_wait_for_tracing() -> bool:
    """In a trace, torch waits for each functional collective at once, where eager PyTorch waits at the first use."""
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    frames = {frame.f_code: frame for frame, _ in traceback.walk_stack(sys._getframe())}
    # Unless it is asked not to, DTensor waits at once in eager PyTorch too.
    if (redistribution := frames.get(redistribute_local_tensor.__code__)) and not redistribution.f_locals["async_op"]:
        return False
    return torch.distributed._functional_collectives._maybe_wrap_tensor.__code__ in frames


def around_export(wrapper: Callable[..., ExportedProgram]) -> contextlib.AbstractContextManager[object]:
    """Sends ``torch.export.export``, even where it was imported by name, to ``wrapper(stock, model, args, ...)``."""
    from torch.export import _trace

    stock = _trace._export

    def export(model: Any, args: Any, kwargs: Any = None, dynamic_shapes: Any = None, **options: Any) -> Any:
        run = functools.partial(wrapper, stock) if options.get("pre_dispatch") else stock
        return run(model, args, kwargs, dynamic_shapes=dynamic_shapes, **options)

    return mock.patch.object(_trace, "_export", export)


def decompose_in_cpp(op: OpOverload, *args: Any) -> Any:
    """A composite op's built-in rule, whatever overrides it in Python."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def export_below_subclasses(
    model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, composites: dict[Any, Callable[..., Any]]
) -> ExportedProgram:
    """Like ``torch.export.export``, but records the ops that tensor subclasses run on their inner tensors."""
    from torch.distributed.tensor._ops import utils as layouts
    from torch.export._trace import _export
    from torch.export.exported_program import _override_composite_implicit_decomp

    # DTensor asks this of every layout that it considers, which would rule out sizes below that of the mesh.
    def is_shardable(shape: Any, *args: Any, stock: Any = layouts.is_tensor_shardable, **kwargs: Any) -> Any:
        return stock([size if (hint := size_hint(size)) is None else hint for size in shape], *args, **kwargs)

    with (
        _override_composite_implicit_decomp(composites),
        size_oblivious(),
        mock.patch.object(layouts, "is_tensor_shardable", is_shardable),
    ):
        program: ExportedProgram = _export(
            model,
            args,
            kwargs,
            dynamic_shapes,
            strict=False,
            pre_dispatch=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    return program


def writes_to_its_inputs(dynamo_graph: fx.Graph) -> bool:
    """Dynamo has run the graph on fake tensors, which count their writes."""
    examples = (node.meta.get("example_value") for node in dynamo_graph.find_nodes(op="placeholder"))
    return any(isinstance(each, torch.Tensor) and not each.is_inference() and each._version for each in examples)


def assert_without_waiting(condition: torch.Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, which a CUDA graph can hold."""
    # Its kernel takes a message of under 255 bytes, and refuses a longer one even if the condition holds.
    torch._assert_async(condition, message.encode()[:254].decode(errors="ignore"))
