"""What refit records of formats 1 to 3 mean: the passes of their time, which they do not name.

Refit needs the graph that was compiled, so the passes whose rules have changed since keep their old form here.
"""

import dataclasses
import functools
from collections import Counter

import torch
from torch import fx

from trt_collectives.distributed.agreement import Accepted, ReplayedAgreement
from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import MAY_SKIP_INPUTS
from trt_collectives.graph.sites import Site
from trt_collectives.ops.kinds import ALL_GATHER, REDUCE_SCATTER
from trt_collectives.passes import strategies
from trt_collectives.passes.collectives.bucket import form_buckets
from trt_collectives.passes.collectives.merge_reductions import Sum, merge_round_trips, merge_sums
from trt_collectives.passes.context import Context, Proposals
from trt_collectives.passes.schedule import place as placement
from trt_collectives.passes.schedule.overlap import reorder
from trt_collectives.passes.schedule.scheduler import Scheduler
from trt_collectives.passes.table import PASSES, Pass
from trt_collectives.schedule import Schedule

FIRST_WITH_TILED_ATTENTION = 4
_NAMES_IN_FORMAT_3 = """
    unorder twin_groups take_over functionalize fuse lift_buffers check_inputs keepdim returned_clones masked_writes
    bound_slices vector_sorts extremes integer_sums remove_copies cache_writes any_dimension merge_reductions sink_views
    bucket copy_unaliasable_caches check_positions return_writes drop_constant_outputs torch_tensorrt_passes
    keep_outputs_apart routed_rows data_sizes dynamic_forms place empty_results fused_kernel epilogue overlap
    copy_engine symmetric staging order return_last_token forbid_stock_aliasing
"""
_OTHERWISE_IN_FORMAT_3 = ("overlap", "copy_engine")
_NOT_IN_FORMAT_1 = """
    returned_clones vector_sorts extremes integer_sums cache_writes copy_unaliasable_caches check_positions
    keep_outputs_apart routed_rows data_sizes dynamic_forms empty_results forbid_stock_aliasing
"""
_OTHERWISE_IN_FORMAT_1 = ("merge_reductions", "bucket", "place", "symmetric")
# Format 1 keys an agreement by its pass's position and name. These passes now use another subject.
_SUBJECTS_OF_FORMAT_1 = {"merge_reductions": "sums", "bucket": "buckets", "place": "placements"}


def passes_of(version: int) -> list[Pass]:
    absent = _NOT_IN_FORMAT_1.split() if version == 1 else ()
    changed = _OTHERWISE_IN_FORMAT_3 + (_OTHERWISE_IN_FORMAT_1 if version == 1 else ())
    passes = [
        dataclasses.replace(PASSES[name], path=f"formats.older_records.{name}") if name in changed else PASSES[name]
        for name in _NAMES_IN_FORMAT_3.split()
        if name not in absent
    ]
    return passes if version == 3 else [*passes, Pass("formats.older_records.keep_ties", is_optional=False)]


def subject_of(key: str, version: int) -> str:
    name = key.partition("-")[2]
    return _SUBJECTS_OF_FORMAT_1.get(name, name) if version == 1 else key


class AgreementOfFormat1(ReplayedAgreement):
    """Format 1 kept only each pass's last agreement, and so lost which scatter and gather pairs were merged.

    Their number is that of the calls which the rest of the record does not account for.
    """

    def __init__(self, accepted: Accepted, as_issued: Schedule) -> None:
        super().__init__(accepted)
        self._pairs = Counter(collective.ranks for collective in as_issued.collectives)
        for subject in ("sums", "buckets"):
            for ranks, keys in accepted.get(subject, {}).items():
                self._pairs[ranks] -= sum(len(turns) - 1 for turns in keys)
        for ranks, keys in accepted.get("placements", {}).items():
            self._pairs[ranks] -= max((turn + 1 for [turn] in keys), default=0)

    def recall(self, subject: str, proposals: Proposals) -> Proposals:
        if subject != "round trips":
            return super().recall(subject, proposals)
        # That settles it if it was all or none of them.
        return {ranks: keys for ranks, keys in proposals.items() if self._pairs[ranks] >= len(keys)}


def keep_ties(module: fx.GraphModule, context: Context) -> None:
    """Up to format 2, the native emitter tied a collective behind these ops. Refit must find the ties' constants."""
    ops = ("aten::slice", "aten::select", "trt_collectives::attend", "trt_collectives::expert_linear")
    for node in module.graph.nodes:
        if queries.name_of(node) in ops:
            node.meta[MAY_SKIP_INPUTS] = True


class _SchedulerInGraphOrder(Scheduler):
    @staticmethod
    def deadlines(collectives: list[Site]) -> dict[fx.Node, int]:
        return {site.node: index for index, site in enumerate(collectives)}


def overlap(module: fx.GraphModule, context: Context) -> None:
    """Compute ran in the graph's order, whichever collective needed it."""
    reorder(module.graph, context, _SchedulerInGraphOrder)


class _CopyEngineWithoutAllToAll(strategies.CopyEngine):
    kinds = (ALL_GATHER, REDUCE_SCATTER)


copy_engine = _CopyEngineWithoutAllToAll().apply


def merge_reductions(module: fx.GraphModule, context: Context) -> None:
    """Sums of any precision merged, and their other terms were then added one by one."""
    totals: dict[fx.Node, fx.Node] = {}

    def flattened(candidate: Sum) -> fx.Node:
        merged = [term for term, _ in candidate.reduced]
        rest = [totals.get(term, term) for term in candidate.terms if term not in merged]
        add = functools.partial(Editor(candidate.root).call, torch.ops.aten.add.Tensor)
        totals[candidate.root] = functools.reduce(add, rest, merged[-1])
        return totals[candidate.root]

    merge_round_trips(module.graph, context)
    merge_sums(module.graph, context, least_bits=0, rebuild=flattened)


def bucket(module: fx.GraphModule, context: Context) -> None:
    """Any other collective ended a bucket."""
    form_buckets(module.graph, context, only_in_a_row=True)


def place(module: fx.GraphModule, context: Context) -> None:
    """Any dtype could be at an engine's edge."""
    context.target = dataclasses.replace(context.target, unbindable_dtypes=())
    placement.place(module, context)


class _SymmetricForBuckets(strategies.Symmetric):
    def takes_tensors(self, count: int) -> bool:
        return True


symmetric = _SymmetricForBuckets().apply
