"""Puts compiled transformers into a pipeline, and its calls under their ``Team``."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from trt_collectives.diffusion import files
from trt_collectives.diffusion.team import Team
from trt_collectives.diffusion.transformer import CompiledTransformer
from trt_collectives.distributed.calls import open_call

# These would pass over the compiled transformers without a word.
_NOT_AFTERWARDS = """
    load_lora_weights unload_lora_weights set_adapters delete_adapters enable_lora disable_lora fuse_lora unfuse_lora
    enable_model_cpu_offload enable_sequential_cpu_offload enable_group_offload
"""


def install(pipeline: Any, transformers: Mapping[str, CompiledTransformer], team: Team) -> None:
    for name, transformer in transformers.items():
        pipeline.register_modules(**{name: transformer})
    # Python looks ``__call__`` up on the class.
    pipeline.__class__ = _compiled_class(pipeline.__class__)
    vars(pipeline)["trt_collectives_team"] = team


def compiled_transformers(pipeline: Any) -> dict[str, CompiledTransformer]:
    return {name: each for name, each in vars(pipeline).items() if isinstance(each, CompiledTransformer)}


@functools.cache
def _compiled_class(stock: Any) -> type:
    @functools.wraps(stock.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = stock.__call__.__get__(self)
        # A pipeline that is made from this one's class has none.
        team = vars(self).get("trt_collectives_team")
        return run(*args, **kwargs) if team is None else team.call(run, args, kwargs)

    members = {name: _refusal(f"call {name} before compile_diffusion") for name in _NOT_AFTERWARDS.split()}
    members = {name: refusal for name, refusal in members.items() if hasattr(stock, name)}
    members["save_pretrained"] = _refusal("save_pretrained would leave out the compiled transformers; use save")
    return type(stock.__name__, (stock,), members | {"__call__": call, "save": _save, "__module__": stock.__module__})


def _save(pipeline: Any, folder: str | os.PathLike[str]) -> None:
    """Writes this rank's part of the compiled transformers, for ``load_diffusion``. Collective over their groups."""
    transformers = compiled_transformers(pipeline)
    with open_call("save", is_collective=True):
        for each in transformers.values():
            each.vectors.require_unchanged()
    files.save(folder, transformers)


def _refusal(message: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(message)

    return refuse
