"""Generates with a sharded model's network on the fakes, through the real plugins and both kernels' source."""

import argparse
import sys
import tempfile

import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, running_engines
from trt_collectives.cli import demo
from trt_collectives.runtime.core import cpp


def fused_launches():
    return cpp.launches_on("one_shot") + cpp.launches_on("two_shot")


def main(arguments):
    if HAS_GPU:
        return "with a GPU, `make demo` runs the real engines"
    fake_gpu.load()
    device = trt_collectives.init_distributed()
    input_ids, decode = demo.encode(arguments.checkpoint, arguments.prompt)
    with (
        demo.checkpoint_or_default(arguments.checkpoint) as checkpoint,
        running_engines(),
        tempfile.TemporaryDirectory() as folder,
    ):
        model = demo.unsharded(checkpoint, device)
        # So that there are as many tokens to compare as were asked for.
        model.generation_config.min_new_tokens = arguments.tokens
        expected_tokens, expected = demo.greedy(model, input_ids, arguments.tokens)
        del model
        trt_collectives.enable(timeout=1800)
        limits = {"max_batch": 1, "max_length": input_ids.shape[1] + arguments.tokens, "dtype": torch.float32}
        compiled = trt_collectives.compile_causal_lm(checkpoint, **limits, disable_tf32=True)
        compiled.generation_config.min_new_tokens = arguments.tokens
        sums = [each for each in trt_collectives.explain(compiled).collectives if each.kind == "all_reduce"]
        assert {(each.placement, each.strategy) for each in sums} == {("plugin", "fused")}
        assert compiled.layout.kernel_calls and not compiled.layout.masked_caches
        before = fused_launches()
        results = [demo.greedy(compiled, input_ids, arguments.tokens)]
        # Prefill, the first step of decode, and its capture, which the others replay.
        assert fused_launches() - before == len(sums) // 2 * (1 if arguments.tokens == 1 else 3)
        compiled.save(folder)
        del compiled
        compiled = trt_collectives.load_causal_lm(folder)
        results.append(demo.greedy(compiled, input_ids, arguments.tokens))
    for tokens, logits in results:
        assert tokens == expected_tokens, (tokens, expected_tokens)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))
    print(
        f"rank {dist.get_rank()}, on the fakes: 2 engines that share "
        f"{sum(x.nbytes for x in compiled.weights.values()) / 1e6:.1f} MB of weights, each with {len(sums) // 2} fused "
        f"all-reduces, {sum(bool(each.epilogue) for each in sums) // 2} with an epilogue; "
        f"{len(compiled.layout.kernel_calls)} layers with the attention kernel; before and after a save and load, the "
        f"unsharded model's {len(tokens)} tokens, with logits within "
        f"{max((logits - expected).abs().max() for _, logits in results):.1e}: {decode(tokens)!r}"
    )
    dist.destroy_process_group()
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    demo.add_arguments(parser)
    with torch.no_grad():
        sys.exit(main(parser.parse_args()))
