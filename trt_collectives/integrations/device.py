"""What the runtime needs to know of the GPU."""

import torch


def is_available() -> bool:
    return torch.cuda.is_available()


def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def is_on_another_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.device.index != torch.cuda.current_device()


def stream_for(tensor: torch.Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def current_stream() -> int:
    """It runs on each call of a module, and ``torch.cuda.current_stream`` takes microseconds."""
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def synchronize() -> None:
    torch.cuda.synchronize()
