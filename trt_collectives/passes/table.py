"""Every rewrite of a graph, in the order in which they run.

A pass is a function ``(module: fx.GraphModule, context: Context)`` that edits the module in place. Its docstring
shows before and after. It makes nodes with ``Editor``, compares sizes with graph/shapes.py, and reports through
``context.changed`` and ``context.skip``. Test it with ``run_passes`` in tests/support, and against eager.

A rewrite at the engine's boundary goes into compiler/boundary/, and gets an ``EngineContext``. It adds named outputs
through ``context.outputs``, and leaves what the outer graph must do with them in ``context.finishers``. A bare engine
has no outer graph: its caller is told the outputs' names, so refuse there what that is not enough for.

The table imports no pass, so that ``Options`` can check names against it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pass:
    # Within the package: the function, or a module whose function has the module's name.
    path: str
    # Whether skip_passes may name it.
    is_optional: bool = True
    # Whether peers can tell that it ran. Then it changes only what they agree to, all ranks must have it switched
    # alike, and, if it is optional, it is left out where a rank may be compiling alone.
    is_observable: bool = False
    # Options of which any one turns it on, by not being False or 0. None counts where peers can be asked.
    switches: tuple[str, ...] = ()
    # Whether it also runs on a model that has neither collectives nor state.
    is_for_any_model: bool = False

    @property
    def name(self) -> str:
        """Refit records store it, so it never changes."""
        return self.path.rpartition(".")[2]


_BOUNDARY = "compiler.boundary."


def _at_boundary(path: str) -> Pass:
    return Pass(_BOUNDARY + path, is_optional=False)


# After these, every collective is an opaque op as the model issues it, and the ranks compare their schedules.
CANONICAL = (
    Pass("passes.canonical.unorder", is_optional=False),
    Pass("passes.canonical.twin_groups", is_optional=False),
    Pass("passes.canonical.take_over", is_optional=False),
    Pass("passes.canonical.functionalize"),
    Pass("passes.canonical.fuse", is_optional=False),
)
LOWERING = (
    _at_boundary("lift_buffers"),
    _at_boundary("check_inputs"),
    Pass("passes.legalize.keepdim", is_for_any_model=True),
    Pass("passes.legalize.returned_clones", is_for_any_model=True),
    Pass("passes.legalize.masked_writes"),
    Pass("passes.legalize.bound_slices"),
    Pass("passes.legalize.vector_sorts"),
    Pass("passes.legalize.extremes"),
    Pass("passes.legalize.integer_sums"),
    Pass("passes.legalize.unconverted_ops"),
    Pass("passes.legalize.float8_casts"),
    Pass("passes.legalize.rms_norms"),
    Pass("passes.state.remove_copies"),
    Pass("passes.state.cache_writes"),
    Pass("passes.legalize.strided_writes"),
    Pass("passes.collectives.any_dimension"),
    Pass("passes.collectives.merge_reductions", is_observable=True, switches=("merge_reductions",)),
    Pass("passes.collectives.sink_views"),
    Pass("passes.collectives.bucket", is_observable=True, switches=("bucket_bytes",)),
    Pass("passes.collectives.bucket.bucket_all_to_alls", is_observable=True, switches=("bucket_bytes",)),
    _at_boundary("aliasing.copy_unaliasable_caches"),
    _at_boundary("check_positions"),
    _at_boundary("writes.return_writes"),
    _at_boundary("outputs.drop_constant_outputs"),
    # Its constant folder would run a stock collective. Only after it is it known which nodes will be in an engine.
    _at_boundary("outputs.torch_tensorrt_passes"),
    _at_boundary("writes.keep_outputs_apart"),
    Pass("passes.legalize.routed_rows", is_observable=True),
    Pass("passes.legalize.data_sizes"),
    Pass("passes.legalize.dynamic_splits"),
    Pass("passes.legalize.dynamic_forms"),
    Pass("passes.legalize.float64_regions"),
    Pass("passes.schedule.place", is_optional=False, is_observable=True),
    Pass("passes.legalize.empty_results"),
    Pass("passes.strategies.fused_kernel", is_observable=True, switches=("fused_all_reduce",)),
    Pass("passes.fusion.epilogue", switches=("fused_all_reduce",)),
    Pass("passes.schedule.overlap", switches=("overlap", "copy_engine")),
    Pass("passes.strategies.copy_engine", is_observable=True, switches=("copy_engine",)),
    Pass("passes.strategies.symmetric", is_observable=True, switches=("symmetric",)),
    Pass("passes.schedule.staging", is_optional=False),
    Pass("passes.schedule.order", is_optional=False),
    _at_boundary("outputs.return_last_token"),
)
# Torch-TensorRT checks its lowered graph for marks that it did not make itself, so these come after that check.
BEFORE_BUILD = (_at_boundary("aliasing.forbid_stock_aliasing"),)
PASSES = {each.name: each for each in (*CANONICAL, *LOWERING, *BEFORE_BUILD)}
# Those that ``lower`` runs.
WITHOUT_ENGINE = tuple(each for each in PASSES.values() if not each.path.startswith(_BOUNDARY))
