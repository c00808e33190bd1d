"""Runs a sharded Llama's network on the doubles, through the real plugin and the fused kernel's own source."""

import sys

import torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import gpu_double
from tests.support.compiler import HAS_GPU, Compiler, running_engines
from trt_collectives.cli.demo import TOKENS, Logits, shard, small_llama
from trt_collectives.runtime.core import cpp


def main(checkpoint=None):
    if HAS_GPU:
        return "with a GPU, `make demo` runs the real engines"
    gpu_double.load()
    device = trt_collectives.init_distributed()
    if checkpoint is None:
        llama = small_llama(dist.get_world_size())
    else:
        llama = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    model, sums = Logits(llama), 2 * llama.config.num_hidden_layers
    input_ids = torch.randint(llama.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    expected = model(input_ids)
    shard(llama, device)

    with running_engines():
        compiled = Compiler(backend="plugin", fused_all_reduce=True, timeout=1800).compile(model, [input_ids])
        plan = [(c.strategy, c.epilogue) for c in trt_collectives.explain(compiled).collectives]
        assert plan == [("fused", "residual+rms_norm")] * sums
        logits = compiled(input_ids)
        assert cpp.launches_on("one_shot") + cpp.launches_on("two_shot") == sums
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))
    print(
        f"rank {dist.get_rank()}, on the doubles: 1 engine, {sums} fused all-reduces with residual+rms_norm; "
        f"largest logit difference {(logits - expected).abs().max():.1e} from the unsharded model"
    )
    dist.destroy_process_group()
    return None


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main(*sys.argv[1:]))
