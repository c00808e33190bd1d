"""Gives an all-reduce the additions and norms that follow it, so that one kernel can do them all.

Before::

    [s] = trt_collectives.all_reduce([x], ...)
    h = add(s, residual)
    y = weight * (h * rsqrt(mean(h ** 2) + 1e-05))
    use(y, h)

After::

    [y, h] = trt_collectives.all_reduce([x], ..., [residual, weight], "residual, keep, rms_norm 1e-05 weight")
    use(y, h)

The same elements go over the wire as before, so peers need not do likewise.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from trt_collectives.graph import editor, pointwise, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import EPILOGUE_REASON, IN_PYTORCH
from trt_collectives.graph.norms import norm_of
from trt_collectives.graph.queries import reshapes_above
from trt_collectives.graph.shapes import dtype_of, is_contiguous, same_size, same_type, shape_of, tensor_of
from trt_collectives.graph.sites import Site, issued
from trt_collectives.ops.emitters import NATIVE
from trt_collectives.ops.epilogue import KEEP, MAX_STEPS, Epilogue, Step
from trt_collectives.passes.context import Context
from trt_collectives.passes.strategies import Fused

# Each link may need a ``keep`` step before it.
_MAX_LINKS = MAX_STEPS // 2


@dataclass
class _Link:
    """One step, as the graph has it."""

    step: Step
    extras: list[fx.Node]
    # The reshapes and copies from the previous link's result to what the step reads.
    approach: list[fx.Node]
    result: fx.Node
    # The nodes that compute the step, the result included.
    nodes: set[fx.Node]


def epilogue(module: fx.GraphModule, context: Context) -> None:
    is_functional = queries.is_functional(module.graph)
    if is_functional:
        _drop_reads_of_dtypes(module.graph)
    for node in [site.node for site in issued(module.graph)]:
        # An earlier site's epilogue may have replaced this one's input.
        site = Site.of(node)
        if site.call.epilogue:
            continue
        reason = _unsupported_reason(site, context) or (None if is_functional else "the graph writes in place")
        links, reason = ([], reason) if reason else _follow(site, context)
        if links:
            site = _fuse(site, links)
            context.changed(f"all-reduces given the epilogue {site.call.epilogue.name}")
            reason = _remark(links, reason, context)
        else:
            context.skip(node, reason)
        site.node.meta[EPILOGUE_REASON] = reason


def _drop_reads_of_dtypes(graph: fx.Graph) -> None:
    """``weight.type_as(total)`` would seem to depend on the all-reduce."""
    for node in graph.find_nodes(op="call_function", target=queries.aten.type_as.default):
        if pointwise.is_cast_or_copy(node):
            source, dtype = queries.operand(node), dtype_of(node)
            if dtype_of(source) != dtype:
                source = Editor(node).call(queries.aten._to_copy.default, source, dtype=dtype)
            editor.replace(node, source)


def _unsupported_reason(site: Site, context: Context) -> str | None:
    if reason := Fused.why_not_fusable(site):
        return reason
    if context.target.emitter is not None and site.placement == IN_PYTORCH:
        return "it runs in PyTorch"
    if (context.options.overlap or context.options.copy_engine) and Fused.is_too_large(site, context.options):
        return "it exceeds fused_all_reduce_max_bytes, and is left to overlap"
    return None


def _remark(links: Sequence[_Link], why_not_more: str, context: Context) -> str:
    if context.target.emitter is NATIVE:
        return "the native emitter builds it from TensorRT's own layers, which saves no launch"
    return "it follows the sum" if any(link.step.is_norm for link in links) else f"no norm is fused: {why_not_more}"


def _follow(site: Site, context: Context) -> tuple[list[_Link], str]:
    """The steps that follow the all-reduce, and why there are no more."""
    links: list[_Link] = []
    value = editor.output(site.node, 0)
    # An all-reduce keeps its input's shape, so a read of a size need not depend on it.
    for size in [user for user in value.users if user.target is queries.aten.sym_size.int]:
        size.replace_input_with(value, site.inputs[0])
    while len(links) < _MAX_LINKS:
        reasons = []
        for link in _candidates(value):
            if (reason := _why_not_linked(site, links, link, context)) is None:
                break
            reasons.append(reason)
        else:
            return links, next(iter(reasons), _nothing_follows(value))
        links.append(link)
        value = link.result
    return links, f"an epilogue has at most {_MAX_LINKS} steps"


def _nothing_follows(value: fx.Node) -> str:
    dtype = str(dtype_of(value)).removeprefix("torch.")
    return (
        f"no {dtype} bias or residual follows, nor a norm over the last dimension that computes in float32 "
        f"and gives {dtype}"
    )


def _approaches(value: fx.Node) -> Iterator[list[fx.Node]]:
    """Each run of reshapes and copies that starts at the value, the empty one first."""
    yield []
    for user in sorted(value.users):
        keeps_elements = user.target in queries.RESHAPES or pointwise.is_cast_or_copy(user)
        if keeps_elements and user.args[0] is value and dtype_of(user) == dtype_of(value):
            yield from ([user, *rest] for rest in _approaches(user))


def _candidates(value: fx.Node) -> Iterator[_Link]:
    """Norms first, since they save the most."""
    starts = [(approach, approach[-1] if approach else value) for approach in _approaches(value)]
    for approach, start in starts:
        if (norm := norm_of(start)) is not None:
            yield _Link(norm.step, norm.extras, approach, norm.result, norm.nodes)
    for approach, start in starts:
        for user in sorted(start.users):
            addend = pointwise.other_operand(user, "add", start)
            if addend is not None and same_type(addend, start):
                yield _Link(Step("residual"), [addend], approach, user, {user})
            elif addend is not None and pointwise.is_row_of(addend, start, may_be_float32=False):
                yield _Link(Step("bias"), [addend], approach, user, {user})


def _why_not_linked(site: Site, links: Sequence[_Link], link: _Link, context: Context) -> str | None:
    name = link.step.name
    if _to_move_before(site.node, link.extras) is None:
        return f"the {name} that follows needs this collective's result, a later one's, or an op with effects"
    if not is_contiguous(link.result):
        return f"the {name} that follows gives a result that is not contiguous"
    if not all(map(context.target.converts, link.nodes)):
        return f"Torch-TensorRT or its settings keep the {name} that follows out of the engine"
    widths = _widths([*links, link])
    if not all(same_size(width, widths[0]) for width in widths):
        return f"the {name} that follows works on rows of another width"
    if not all(_has_width(site.inputs[0], width) or (isinstance(width, int) and width > 0) for width in widths):
        return f"the {name} that follows works on rows whose width is neither fixed nor the sum's"
    return None


def _widths(links: Sequence[_Link]) -> list[int]:
    return [shape_of(link.result)[-1] for link in links if link.step.name != "residual"]


def _has_width(node: fx.Node, width: int) -> bool:
    return any(same_size(last, width) for last in shape_of(node)[-1:])


def _can_move(node: fx.Node) -> bool:
    return not node.is_impure() and not queries.subgraphs(node)


def _to_move_before(site: fx.Node, wanted: Iterable[fx.Node]) -> list[fx.Node] | None:
    """What the wanted nodes need from behind the site, in order; None if some of that cannot move."""
    late = queries.ancestors(wanted, lambda node: not node < site)
    return sorted(late) if all(map(_can_move, late)) else None


def _is_read_elsewhere(node: fx.Node, inside: set[fx.Node], results: set[fx.Node]) -> bool:
    """Whether anything will still need the node once the op gives the links' results."""
    return any(
        reader not in inside or _is_read_elsewhere(reader, inside, results)
        for reader in pointwise.readers(node)
        if reader not in results and (reader.users or not _can_move(reader))
    )


def _fuse(site: Site, links: Sequence[_Link]) -> Site:
    """Returns the site that takes this one's place."""
    total = editor.output(site.node, 0)
    inside = {node for link in links for node in (*link.approach, *link.nodes)}
    results = {link.result for link in links}

    steps: list[Step] = []
    # What each result of the op replaces, and the reshapes that give it that node's shape.
    kept: list[tuple[fx.Node, list[fx.Node]]] = []
    value, reshapes = total, list[fx.Node]()
    for link in links:
        if _is_read_elsewhere(value, inside, results):
            steps.append(KEEP)
            kept.append((value, reshapes))
        steps.append(link.step)
        value, reshapes = link.result, reshapes + [node for node in link.approach if node.target in queries.RESHAPES]

    # The kernel reads extras as flat memory, and a reshape between two plugins might become a copy.
    extras = [_before_reshapes(extra) for link in links for extra in link.extras]
    for node in _to_move_before(site.node, extras) or ():
        site.node.prepend(node)
    for node in (total, *inside):
        for check in filter(pointwise.is_metadata_check, list(node.users)):
            node.graph.erase_node(check)

    edit, [source] = Editor(site.node), site.inputs
    width = next(iter(_widths(links)), None)
    is_reshaped = width is not None and not _has_width(source, width)
    wire = edit.call(queries.aten.reshape.default, source, [-1, width]) if is_reshaped else source
    fused = edit.site(dataclasses.replace(site.call, epilogue=Epilogue(tuple(steps))), [wire], extras)
    fused.node.meta = site.node.meta | {"val": fused.node.meta["val"]}
    for (old, views), new in zip([(value, reshapes), *kept], editor.results(fused), strict=True):
        edit = Editor(old)
        new = edit.reshape(new, edit.shape(source)) if is_reshaped else new
        for view in views:
            new = edit.repeat(view, on=new)
        old.replace_all_uses_with(new)
    queries.erase_if_unused(sorted({total, *inside}.union(*(node.users for node in (total, *inside)))))
    editor.erase(site.node)
    return fused


def _before_reshapes(node: fx.Node) -> fx.Node:
    chain = reshapes_above(node)
    return queries.operand(chain[0]) if chain and tensor_of(queries.operand(chain[0])) is not None else node
