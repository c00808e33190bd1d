"""The last step of each example."""

from typing import Any

import torch
import torch.distributed as dist

import trt_collectives


@torch.no_grad()
def compile_and_compare(
    model: torch.nn.Module, x: torch.Tensor, *, expected: torch.Tensor | None, **options: Any
) -> None:
    if x.is_cuda:
        import torch_tensorrt

        trt_collectives.enable(**options)
        compiled = runnable = torch_tensorrt.compile(model, ir="dynamo", inputs=[x], disable_tf32=True)
        how = "the engines agree"
    else:
        with trt_collectives.offline(**options):
            import torch_tensorrt

            compiled = torch_tensorrt.compile(model, ir="dynamo", inputs=[x])
        runnable = trt_collectives.lower(trt_collectives.export(model, (x,)), **options)
        how = "no GPU, so the engines were only built; the lowered graph agrees"

    torch.testing.assert_close(runnable(x), expected, rtol=1e-3, atol=1e-3)
    if dist.get_rank() == dist.get_world_size() - 1:
        print(trt_collectives.explain(compiled), f"{how} with the unsharded model", sep="\n\n")
