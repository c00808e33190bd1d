"""The arithmetic and the weights of a network's experts, beside the least possible. It runs on the fakes."""

import logging
import tempfile

import torch
import torch.distributed as dist

import trt_collectives
from benchmarks.timing import say
from tests.support import causal_lms, fake_gpu
from tests.support.compiler import running_engines

# The routing of Qwen3-30B-A3B and of Mixtral-8x7B. The widths cancel out, and no other weight has these.
FAMILIES = {
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 20},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 20},
}
TOKENS = (1, 512)


def costs(model, whole, own_experts, tokens):
    """Of the first product: its rows, the experts that it reads and those that it gathers; then the least of those."""
    request, experts = causal_lms.prompts(tokens), whole.model.layers[0].mlp.experts
    chosen = []
    with experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1])):
        whole(**request)
    with causal_lms.watching_layers(
        model.decode if tokens == 1 else model.prefill, "GATHER", "MATRIX_MULTIPLY"
    ) as calls:
        model.generate(**request, max_new_tokens=1)

    matrix = experts.gate_up_proj.shape[1:]
    with_weights = [
        (x, y) for (x, y), _ in calls if any(each.dim() == 3 and each.shape[1:] == matrix for each in (x, y))
    ]
    (_, owners), (rows, _) = with_weights[-2:]
    # The benchmark reports rank 0, which has the first experts.
    own = chosen[0][chosen[0] < own_experts]
    return rows.shape[0] * rows.shape[1], len(own), len(owners.unique()), len(owners), len(own.unique())


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    fake_gpu.load()
    trt_collectives.init_distributed()
    with running_engines(), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        trt_collectives.enable(backend="plugin")
        for family, sizes in FAMILIES.items():
            whole = causal_lms.tiny(family, **sizes)
            for shards in (1, dist.get_world_size()):
                sharded = causal_lms.loaded_in_shards(whole, f"{folder}/{family}{shards}", ep_size=shards)
                model = causal_lms.compiled(sharded, max_batch=1, max_length=max(TOKENS) + 1)
                for tokens in TOKENS:
                    figures = costs(model, whole, whole.model.layers[0].mlp.experts.num_experts // shards, tokens)
                    say(
                        f"{family}, ep_size {shards}, {tokens} token(s): "
                        + "{} rows multiplied, least {}; {} experts read and {} gathered, least {}".format(*figures)
                    )
    dist.destroy_process_group()
