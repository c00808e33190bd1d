"""Finds how a pipeline calls its transformers, by running it with zeros for their results and without its decoder."""

import contextlib
import functools
import inspect
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trt_collectives.diffusion.arguments import Arguments
from trt_collectives.diffusion.skeleton import Outline, Skeleton
from trt_collectives.diffusion.support import refuse
from trt_collectives.errors import CaptureError
from trt_collectives.integrations import diffusers
from trt_collectives.integrations.patching import temporarily
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.integrations.torch.tensors import tree_map

logger = logging.getLogger("trt_collectives")

# A batch's first prompt, and its others. The longest is cut to what the pipeline takes.
_PROMPTS = (("", ""), ("a", "a"), ("a " * 2048, "a"))
Observed = list[tuple[Arguments, Outline]]


def observe(
    pipeline: Any, calls: Sequence[Mapping[str, Any]], skeletons: Mapping[str, Skeleton]
) -> dict[str, Observed]:
    """The distinct calls of each transformer."""
    seen: dict[str, dict[object, tuple[Arguments, Outline]]] = {name: {} for name in skeletons}

    def forward(name: str, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(skeletons[name].model, args, kwargs)
        if empty := [name for name, tensor in arguments.tensors.items() if not tensor.numel()]:
            raise ValueError(f"one of calls gives the transformer an empty {empty[0]}")
        if (key := arguments.key()) not in seen[name]:
            seen[name][key] = arguments, _outline_of(skeletons[name], arguments)
        device = next(iter(arguments.tensors.values())).device
        return tree_map(functools.partial(_zeros_like, device), seen[name][key][1].output)

    latents_only = {"output_type": "latent"} if "output_type" in inspect.signature(pipeline.__call__).parameters else {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_quietly(pipeline))
        for name in skeletons:
            stack.enter_context(temporarily(getattr(pipeline, name), "forward", functools.partial(forward, name)))
        # Without their generators, which would advance.
        calls = [{name: x for name, x in call.items() if name != "generator"} | latents_only for call in calls]
        for call in calls:
            pipeline(**call)
        for call in _with_other_prompts(calls):
            try:
                pipeline(**call)
            except Exception:
                logger.debug("the pipeline takes no such prompt", exc_info=True)
    for name in (name for name in skeletons if not seen[name]):
        raise ValueError(f"none of calls reaches the pipeline's {name}; give one more steps")
    return {name: list(each.values()) for name, each in seen.items()}


def _outline_of(skeleton: Skeleton, arguments: Arguments) -> Outline:
    try:
        outline = skeleton.run(arguments, real=arguments.tensors)
    except CaptureError:
        raise
    except Exception as error:
        refuse(skeleton.model, f"it does not run on these arguments without the values of its weights: {error}")
    if dependent := outline.modules_with_fake_tables():
        skeleton.table_modules = [name for name in skeleton.table_modules if name not in dependent]
        return _outline_of(skeleton, arguments)
    return outline


def _zeros_like(device: torch.device, leaf: Any) -> Any:
    with unset_fake_temporarily():
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device=device) if isinstance(leaf, torch.Tensor) else leaf


def _with_other_prompts(calls: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Some pipelines pass only as many tokens as the prompt has, and a mask only if a batch's prompts differ."""
    prompted = [call for call in calls if isinstance(call.get("prompt"), str | list)]
    if not prompted:
        return
    call = max(prompted, key=_batch_of)
    one_each = {name: 1 for name in call if name.endswith("_per_prompt")}
    for first, others in _PROMPTS:
        prompts = [first, *[others] * (_batch_of(call) - 1)]
        yield {**call, **one_each, "prompt": first if isinstance(call["prompt"], str) and not prompts[1:] else prompts}


def _batch_of(call: Mapping[str, Any]) -> int:
    repeats: list[int] = [count or 1 for name, count in call.items() if name.endswith("_per_prompt")]
    return math.prod(repeats) * (1 if isinstance(call["prompt"], str) else len(call["prompt"]))


@contextlib.contextmanager
def _quietly(pipeline: Any) -> Iterator[None]:
    """With no progress bar, no warning about our own prompts, and no trace in the random numbers."""
    with contextlib.ExitStack() as stack:
        stack.callback(pipeline.set_progress_bar_config, **diffusers.progress_bar_config(pipeline))
        pipeline.set_progress_bar_config(disable=True)
        for library in map(logging.getLogger, ("diffusers", "transformers")):
            stack.callback(library.setLevel, library.level)
            library.setLevel(logging.ERROR)
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        stack.enter_context(torch.random.fork_rng(devices))
        yield
