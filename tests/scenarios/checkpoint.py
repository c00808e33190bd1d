"""Generates with a sharded model's network on the doubles, through the real plugin and the fused kernel's source."""

import argparse
import sys

import torch
import torch.distributed as dist

import trt_collectives
from tests.support import gpu_double
from tests.support.causal_lms import shard_bytes
from tests.support.compiler import HAS_GPU, engines_of, running_engines
from trt_collectives.cli import demo
from trt_collectives.runtime.core import cpp


def main(arguments):
    if HAS_GPU:
        return "with a GPU, `make demo` runs the real engines"
    gpu_double.load()
    device = trt_collectives.init_distributed()
    model, input_ids, decode = demo.load(arguments.checkpoint, arguments.prompt)
    # So that there are as many tokens to compare as were asked for.
    model.generation_config.min_new_tokens = arguments.tokens
    expected_tokens, expected = demo.greedy(model, input_ids, arguments.tokens)
    demo.shard(model, device)

    with running_engines():
        trt_collectives.enable(backend="plugin", fused_all_reduce=True, timeout=1800)
        length = input_ids.shape[1] + arguments.tokens
        compiled = trt_collectives.compile_causal_lm(model, max_batch=1, max_length=length, disable_tf32=True)
        sums = [each for each in trt_collectives.explain(compiled).collectives if each.kind == "all_reduce"]
        assert {(each.placement, each.strategy) for each in sums} == {("plugin", "fused")}
        [engine] = engines_of(compiled.step)
        tokens, logits = demo.greedy(compiled, input_ids, arguments.tokens)
        # Prefill, the first step of decode, and the capture of the second, which the others replay.
        assert cpp.launches_on("one_shot") + cpp.launches_on("two_shot") == len(sums) * min(len(tokens), 3)
    assert tokens == expected_tokens, (tokens, expected_tokens)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))
    epilogues = sum(bool(each.epilogue) for each in sums)
    print(
        f"rank {dist.get_rank()}, on the doubles: 1 engine of {len(engine.serialized_engine) / 1e6:.1f} MB for "
        f"{shard_bytes(model) / 1e6:.1f} MB of weights, {len(sums)} fused all-reduces, {epilogues} "
        f"with an epilogue; the unsharded model's {len(tokens)} tokens, with logits within "
        f"{(logits - expected).abs().max():.1e}: {decode(tokens)!r}"
    )
    dist.destroy_process_group()
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    demo.add_arguments(parser)
    with torch.no_grad():
        sys.exit(main(parser.parse_args()))
