"""The process of a job that checks decode attention and its peers, and then times them."""

import functools
import json
import math
import runpy
import sys
from pathlib import Path

import torch

from tests.gpu.check import ROOT, lineup
from tests.gpu.check.device import Fake, Gpu
from tests.gpu.check.findings import Setting
from tests.gpu.check.shim import Shim

_examples = runpy.run_path(str(ROOT / "trt_collectives" / "runtime" / "attention_example.py"))
Example, Row = _examples["Example"], _examples["Row"]

# A graph goes round so many layers that, as in a model, a cache has left the L2 cache before it is read again.
L2_CACHES, MOST_LAYERS = 4, 32
REPLAYS = 9
FLASHINFER_PAGE, FLASHINFER_WORKSPACE_BYTES = 16, 128 << 20


class Layer(Example):
    """Full rows, which already hold the new token for the contenders that do not write it."""

    def __init__(self, setting, batch, positions, device, seed):
        heads, kv_heads = lineup.ATTENTION_HEADS[setting]
        width = lineup.HEAD_DIM
        fields = {"cache": 0, "slots": batch, "max_length": positions, "heads": heads, "kv_heads": kv_heads}
        fields |= {"head_dim": width, "v_head_dim": width, "window": 0, "chunk": 0, "rotary_dim": width}
        norm = "rms_norm 1e-06 round weight" if setting == Setting.QWEN_ATTENTION else "none"
        fields |= {"has_sinks": 0, "scale": width**-0.5, "softcap": 0.0, "norm": norm}
        rows = [Row(slot, 0, positions - 1) for slot in range(batch)]
        super().__init__(fields, torch.bfloat16, rows, device, source=device, holes=0, seed=seed)
        self.query, *news = self.new_token()
        for cache, new in zip(self.caches, news, strict=True):
            cache[:, :, -1] = new

    def is_wrong(self, output):
        want, tolerance = self.expected()
        return not ((output.reshape(want.shape) - want).abs() <= tolerance).all()


# Each contender takes the job and a Layer, and returns what enqueues one call and gives its output.


def ours(job, layer):
    output = layer.qkv.new_empty(len(layer.rows), layer.fields["heads"] * lineup.HEAD_DIM)
    workspace = layer.qkv.new_empty(job.shim.attention_workspace_bytes(layer.fields), dtype=torch.uint8)
    return lambda: job.shim.attention(layer.fields, layer.inputs, output, workspace, job.stream)


def torch_grouped(job, layer):
    attend = torch.nn.functional.scaled_dot_product_attention
    return functools.partial(attend, layer.query[:, :, None], *layer.caches, enable_gqa=True)


def torch_folded(job, layer):
    """A group's heads as the queries of one head, so that any of torch's kernels reads the cache once."""
    query = layer.query.unflatten(1, (layer.fields["kv_heads"], -1))
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, query, *layer.caches)


def memcpy(job, layer):
    return functools.partial(torch.empty_like(layer.caches[0]).copy_, layer.caches[0])


def copying_kernel(job, layer):
    return functools.partial(torch.mul, layer.caches[0], 1, out=torch.empty_like(layer.caches[0]))


def flashinfer(job, layer):
    pages = [x.unflatten(2, (-1, FLASHINFER_PAGE)).transpose(1, 2).flatten(0, 1).contiguous() for x in layer.caches]
    wrapper = planned_flashinfer(*layer.query.shape[:2], *layer.caches[0].shape[1:3], layer.query.device)
    return functools.partial(wrapper.run, layer.query.contiguous(), tuple(pages))


@functools.lru_cache(maxsize=1)
def planned_flashinfer(batch, heads, kv_heads, positions, device):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    pages, like = positions // FLASHINFER_PAGE, {"dtype": torch.int32, "device": device}
    table = pages * torch.arange(batch + 1, **like), torch.arange(batch * pages, **like)
    last_page = torch.full((batch,), FLASHINFER_PAGE, **like)
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    wrapper.plan(*table, last_page, heads, kv_heads, lineup.HEAD_DIM, FLASHINFER_PAGE, **dtypes)
    return wrapper


TEAMS = {
    "attention": {
        lineup.ATTENTION: ours,
        lineup.TORCH_ATTENTION: torch_grouped,
        lineup.TORCH_FOLDED_ATTENTION: torch_folded,
        lineup.MEMCPY: memcpy,
        lineup.COPY_KERNEL: copying_kernel,
    },
    "flashinfer": {lineup.FLASHINFER: flashinfer},
}


class AttentionJob:
    def __init__(self, setting, has_gpu, shim, folder):
        self.shim, self.device = shim, Gpu(0) if has_gpu else Fake(shim)
        self.stream = self.device.new_stream()
        self.sizes = lineup.sizes(setting) if has_gpu else lineup.ATTENTION_SIZES_ON_THE_FAKE
        self._l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size if has_gpu else 0
        self._setting, self._figures = setting, folder / "figures.jsonl"

    def run(self, contenders, batch, positions):
        """Returns whether all values were right."""
        needed = math.ceil(L2_CACHES * self._l2_bytes / lineup.attention_bytes(self._setting, batch, positions))
        with self.device.on(self.stream):
            layers = [
                Layer(self._setting, batch, positions, self.device.torch_device, seed)
                for seed in range(min(max(needed, 2), MOST_LAYERS))
            ]
            are_right = [self._measure(*contender, layers, (batch, positions)) for contender in contenders.items()]
        return all(are_right)

    def _measure(self, name, contender, layers, size):
        def is_wrong(layer, output):
            self.device.synchronize()
            if name in (lineup.MEMCPY, lineup.COPY_KERNEL):
                return not torch.equal(output, layer.caches[0])
            return layer.is_wrong(output)

        calls = [contender(self, layer) for layer in layers]
        if is_wrong(layers[0], calls[0]()):
            print(f"FAILED {name} at {size[0]} x {size[1]}: wrong values when called directly")
            return False
        calls *= MOST_LAYERS // len(calls) if self._l2_bytes else 1
        graph, outputs = self.device.capture(self.stream, lambda: [call() for call in calls])
        for output in outputs:
            output.fill_(math.nan)
        graph.replay()
        if is_wrong(layers[0], outputs[0]) or is_wrong(layers[-1], outputs[-1]):
            print(f"FAILED {name} at {size[0]} x {size[1]}: wrong values when replayed")
            return False
        print(f"right: {name} at {size[0]} x {size[1]}")

        if (microseconds := self.device.microseconds(graph.replay, self.stream, REPLAYS)) is not None:
            figure = {"contender": name, "tokens": size[0], "width": size[1], "microseconds": microseconds / len(calls)}
            with self._figures.open("a") as file:
                file.write(json.dumps(figure) + "\n")
        graph.reset()
        return True


def main(team, setting, _ranks, device, shim, folder):
    job = AttentionJob(Setting(setting), device == "gpu", Shim(shim), Path(folder))
    are_right = [job.run(TEAMS[team], *size) for size in job.sizes]
    return int(not all(are_right))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(*sys.argv[1:]))
