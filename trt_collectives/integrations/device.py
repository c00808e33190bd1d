"""What the runtime needs to know of the GPU."""

import torch


def is_available() -> bool:
    return torch.cuda.is_available()


def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def stream_for(tensor: torch.Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def synchronize() -> None:
    torch.cuda.synchronize()
