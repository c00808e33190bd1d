"""Shards a Hugging Face model with torch's DTensor styles, as users of ``parallelize_module`` do."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def shard(model, device):
    """By the model's own plan. Attention stays whole if the ranks cannot share its heads."""
    ranks, config = dist.get_world_size(), model.config
    styles = {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(),
        "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
        "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    }
    plan = {name: styles[style] for name, style in config.base_model_tp_plan.items() if style in styles}
    if config.num_key_value_heads % ranks:
        plan = {name: style for name, style in plan.items() if ".self_attn." not in name}
    # Every rank has loaded the same weights, so each just keeps its part.
    parallelize_module(model.base_model, init_device_mesh(device.type, (ranks,)), plan, src_data_rank=None)
