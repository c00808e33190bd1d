"""Undoes the schedule stage, so that a lowered program can be lowered again, with other options.

Before::

    t0 = token([x])
    [t1] = all_gather.start([w], after=[t0]);  [g, t2] = all_gather.wait([w], after=[t1])
    [y, t3] = all_reduce([x], after=[t2], extras=[r], epilogue="residual")
    finish(t3)

After::

    [g] = all_gather([w])
    [s] = all_reduce([x])
    y = add(s, r)
"""

from torch import fx

from trt_collectives.formats.versions import PROGRAM_FORMAT, require_readable
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import EPILOGUE_REASON, OVERLAPS
from trt_collectives.graph.sites import Site, result_index, sites, waits_by_start
from trt_collectives.ops.epilogue import NO_EPILOGUE
from trt_collectives.ops.kinds import DIRECT
from trt_collectives.ops.ordering import FINISH, TIE, TOKEN
from trt_collectives.passes.context import Context


def unorder(module: fx.GraphModule, context: Context) -> None:
    graph = module.graph
    tokens = graph.find_nodes(op="call_function", target=TOKEN)
    if not tokens:
        return
    for token in tokens:
        require_readable("the program", queries.named_arguments(token)["format"], PROGRAM_FORMAT)
    for node in graph.find_nodes(op="call_function", target=FINISH):
        if queries.named_arguments(node)["manifest"]:
            raise ValueError("the module is already compiled")
        editor.erase(node)
    for tie in graph.find_nodes(op="call_function", target=TIE):
        editor.replace(tie, queries.operand(tie))
    waits = waits_by_start(graph)
    for site in sites(graph):
        site.update(after=[])
    for token in reversed(tokens):
        editor.erase(token)
    for site in sites(graph):
        queries.erase_if_unused(user for user in site.node.users if result_index(user) == site.result_count)
    for start, wait in waits.items():
        editor.replace(wait.node, start)
    for site in sites(graph):
        site.update(phase="whole", strategy=DIRECT, slot=-1, staging_bytes=0, source="")
        editor.refresh(site.node)
        # Where shapes are not recorded, no pass touches the site, so it can keep its epilogue.
        if site.call.epilogue and site.tensors() is not None:
            _expand_epilogue(site)
    for node in graph.nodes:
        node.meta.pop(OVERLAPS, None)
        node.meta.pop(EPILOGUE_REASON, None)
    context.changed("earlier schedules undone")


def _expand_epilogue(site: Site) -> None:
    """Puts a site's epilogue back into the graph as ordinary nodes. The site must have no token."""
    total, *kept = editor.results(site)
    users = list(total.users)
    end = max([total, *kept]).next
    last, *values = site.call.epilogue.apply(Editor(end, site.node), total, total.meta["val"].dtype, site.extras)
    for user in users:
        user.replace_input_with(total, last)
    for old, new in zip(kept, values, strict=True):
        editor.replace(old, new)
    site.update(epilogue=NO_EPILOGUE, extras=[])
    editor.refresh(site.node)
