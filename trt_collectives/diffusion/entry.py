"""``compile_diffusion`` and ``load_diffusion``. Both import diffusers and Torch-TensorRT when they are called."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from trt_collectives import options
from trt_collectives.compiler import activation, stepping
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.calls import open_call
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.integrations.patching import temporarily
from trt_collectives.integrations.python import tuned_for_tracing
from trt_collectives.runtime import connection
from trt_collectives.runtime.connecting import connect
from trt_collectives.schedule import schedule_of
from trt_collectives.serving import progress
from trt_collectives.serving.building import engines_device, require_enabled, settings_with, warn_of_splits
from trt_collectives.serving.shared_weights import CopiedVectors

if TYPE_CHECKING:
    from trt_collectives.diffusion.signature import Signature
    from trt_collectives.diffusion.skeleton import Skeleton
    from trt_collectives.diffusion.step import Built

Pipeline = TypeVar("Pipeline")


@tuned_for_tracing
def compile_diffusion(
    pipeline: Pipeline, calls: Sequence[Mapping[str, Any]], *, parallel: Any = None, **settings: Any
) -> Pipeline:
    """Makes each denoising transformer of a diffusers pipeline one engine on each rank. Collective.

    Our options are those of ``enable``, where ``overlap`` and ``copy_engine`` are on unless they were given.

    Args:
        pipeline: As it was loaded, whole on every rank. It is changed in place, moved to this rank's GPU, and returned.
        calls: Keyword arguments for the pipeline, such as those of the smallest and the largest picture. The engines
            serve these and all sizes between them.
        parallel: diffusers' ``ContextParallelConfig``, its ``TensorParallelConfig``, or a list with one of each. By
            default, Ulysses over the job's ranks.
        settings: Passed to ``torch_tensorrt.dynamo.compile``.
    """
    _require_pipeline(pipeline)
    if isinstance(calls, Mapping) or not calls or not all(isinstance(call, Mapping) for call in calls):
        raise TypeError("calls must be a list with the pipeline's keyword arguments, as in [{'prompt': 'a cat'}]")
    settings = settings_with(settings)
    require_enabled()

    from trt_collectives.diffusion import learning, probing, step
    from trt_collectives.diffusion.mesh import mesh_of
    from trt_collectives.diffusion.skeleton import Skeleton
    from trt_collectives.diffusion.support import require_supported

    device, chosen = engines_device(), options.with_defaults({})
    mesh, parts, vectors = mesh_of(parallel, device), {}, {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(options.by_default(overlap=True, copy_engine=True))
        stack.enter_context(stepping.building())
        with open_call("compile", is_collective=chosen.verify or chosen.connect):
            models = _transformers_of(pipeline)
            for model in models.values():
                require_supported(model, mesh)
            skeletons = {name: Skeleton(model, device) for name, model in models.items()}
            _move_all_but(models.values(), pipeline, device)
            with progress.shown(type(pipeline).__name__, "running it on calls"):
                observed = probing.observe(pipeline, calls, skeletons)
        for name, model in models.items():
            with progress.shown(name), open_call("compile", is_collective=chosen.verify or chosen.connect):
                signature, example, outline = learning.learn(skeletons[name], observed.pop(name), mesh)
                built = step.build(step.Step(model, mesh, device, signature, example, outline), device, settings)
            parts[name], vectors[name] = (skeletons[name], signature, built), CopiedVectors.of(model, device)
    warn_of_splits({name: built.module for name, (_, _, built) in parts.items()})

    peers = [connection.current().ranks[group.ranks] for group in mesh if group.size > 1]
    is_together = chosen.connect and has_peers() and not activation.is_offline()
    # Loading an engine may fail on one rank alone.
    with Rendezvous(peers if is_together else [], chosen.timeout, "compile") as rendezvous, rendezvous.long_work():
        _install(pipeline, parts, vectors, device)
    return pipeline


def load_diffusion(
    pipeline: Pipeline,
    folder: str | os.PathLike[str],
    *,
    groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None,
) -> Pipeline:
    """Puts this rank's part of what a compiled pipeline's ``save`` wrote into a pipeline. Collective over its groups.

    Args:
        pipeline: Loaded with None for each transformer, which spares the memory. It is changed in place, moved to
            this rank's GPU, and returned.
        folder: As it was given to ``save``.
        groups: Moves the transformers to other ranks, as in ``connect``.
    """
    _require_pipeline(pipeline)
    require_enabled()

    from trt_collectives.diffusion.files import Saved
    from trt_collectives.diffusion.pipeline import compiled_transformers
    from trt_collectives.serving.folder import loading

    device = engines_device()
    with loading(folder, groups or {}, Saved) as saved:
        for name in (name for name in saved.description["transformers"] if name not in vars(pipeline)):
            raise ValueError(f"{folder} holds a {name}, but a {type(pipeline).__name__} has none")
        _install(pipeline, dict(saved.transformers(device)), {}, device)
    if has_peers() and not activation.is_offline():
        connect(*compiled_transformers(pipeline).values(), groups=groups)
    return pipeline


def _install(
    pipeline: Any,
    parts: Mapping[str, tuple[Skeleton, Signature, Built]],
    vectors: Mapping[str, CopiedVectors],
    device: torch.device,
) -> None:
    from trt_collectives.diffusion.pipeline import install
    from trt_collectives.diffusion.team import Team
    from trt_collectives.diffusion.transformer import Activations, CompiledTransformer

    team = Team(schedule_of(next(iter(parts.values()))[2].module).groups(), device)
    activations = None if activation.is_offline() else Activations(device)
    transformers = {
        name: CompiledTransformer(*each, team, activations, vectors.get(name) or CopiedVectors([]))
        for name, each in parts.items()
    }
    install(pipeline, transformers, team)
    pipeline.to(device)


def _move_all_but(models: Iterable[Any], pipeline: Any, device: torch.device) -> None:
    """The encoders are about to run, which takes long on a CPU. A transformer may fit only in slices."""
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(temporarily(model, "to", lambda *_: None))
        pipeline.to(device)


def _require_pipeline(pipeline: Any) -> None:
    if importlib.util.find_spec("diffusers") is None:
        raise ImportError("pipelines need diffusers; install trt_collectives with the extra `diffusers`")
    import diffusers

    from trt_collectives.diffusion.pipeline import compiled_transformers

    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise TypeError(f"expected a pipeline as from DiffusionPipeline.from_pretrained, not {type(pipeline).__name__}")
    if compiled_transformers(pipeline):
        raise ValueError("the pipeline is compiled already; load it anew")


def _transformers_of(pipeline: Any) -> dict[str, Any]:
    import diffusers

    components = pipeline.components.items()
    models = {name: x for name, x in components if "transformer" in name and isinstance(x, diffusers.ModelMixin)}
    if not models:
        raise ValueError(f"{type(pipeline).__name__} has no denoising transformer, and a U-Net is not supported")
    return models
