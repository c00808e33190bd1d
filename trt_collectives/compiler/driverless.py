"""Stand-ins for each place where Torch-TensorRT touches the driver while it compiles."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trt_collectives.graph.sites import issued
from trt_collectives.integrations import patches, tensorrt

# Free and total.
_MEMORY = (80 << 30, 80 << 30)


@dataclass(frozen=True)
class Engine:
    # The serialized engine, which TensorRT-RTX loads on a GPU.
    plan: bytes = field(repr=False)
    # How many collectives it holds.
    collectives: int


@dataclass
class Build:
    engines: list[Engine] = field(default_factory=list)


class _Plan:
    """Answers for a deserialized engine."""

    def __init__(self, plan: bytes) -> None:
        self._plan = plan

    def get_aliased_input_tensor(self, name: str) -> None:
        return None

    def serialize(self) -> bytes:
        return self._plan


class _Runtime:
    def __init__(self, build: Build) -> None:
        self._build = build
        self.collectives_in_next = 0

    def deserialize_cuda_engine(self, plan: Any) -> _Plan:
        self._build.engines.append(Engine(bytes(plan), self.collectives_in_next))
        return _Plan(self._build.engines[-1].plan)


@contextlib.contextmanager
def driverless(compute_capability: tuple[int, int], set_up: Callable[[torch.nn.Module], object]) -> Iterator[Build]:
    """``set_up`` receives each engine's module, in place of the loading of its engine."""
    target = _target(compute_capability)
    build = Build()
    runtime = _Runtime(build)

    def configure(stock: Callable[..., Any], interpreter: Any, *args: Any, **kwargs: Any) -> Any:
        config = stock(interpreter, *args, **kwargs)
        config.num_compute_capabilities = 1
        config.set_compute_capability(target, 0)
        runtime.collectives_in_next = len(issued(interpreter.module.graph))
        return config

    with pretending_a_gpu(compute_capability):
        importlib.import_module("torch_tensorrt")
        with (
            patches.TORCH_DEVICE.wrapped(lambda *_: torch.device("cpu")),
            patches.BUILDER_CONFIG.wrapped(configure),
            patches.TRT_RUNTIME.wrapped(lambda *_: runtime),
            patches.LOAD_ENGINE.wrapped(lambda _, module: set_up(module)),
            patches.DISOWN_OUTPUTS.wrapped(lambda *_: None),
        ):
            yield build


@contextlib.contextmanager
def pretending_a_gpu(compute_capability: tuple[int, int]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for target, answer in zip(patches.CUDA_QUERIES.targets, (tuple(compute_capability), 0, _MEMORY), strict=True):
            stack.enter_context(target.wrapped(lambda *_, answer=answer, **__: answer))
        yield


def _target(compute_capability: tuple[int, int]) -> Any:
    trt = tensorrt.bindings()
    if trt is None or not tensorrt.is_rtx():
        raise RuntimeError("offline needs TensorRT-RTX, whose builder runs without a GPU; install the extra `rtx`")
    names = [name for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    # Collectives need compute capability 8.0.
    known = {capability: name for name in names if (capability := divmod(int(name[2:]), 10)) >= (8, 0)}
    if not isinstance(compute_capability, tuple | list) or tuple(compute_capability) not in known:
        raise ValueError(f"compute_capability must be one of {', '.join(map(str, known))}, not {compute_capability!r}")
    return getattr(trt.ComputeCapability, known[compute_capability[0], compute_capability[1]])
