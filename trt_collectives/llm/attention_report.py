"""What ``explain`` reports about attention and the KV cache in decode."""

from collections import Counter
from collections.abc import Sequence

from trt_collectives.llm.layout import Layout
from trt_collectives.ops.attention import DecodeAttention


def describe(layout: Layout, checks: Sequence[str]) -> list[str]:
    """``checks`` are the results of the kernel's self-test on this GPU."""
    lines = [
        f"{count} layer(s) decode with our kernel, which reads only the positions that a row may see: {kind}"
        for kind, count in Counter(map(_kind_of, layout.kernel_calls)).items()
    ]
    if layout.kernel_calls:
        lines += checks or ["the kernel has not been checked on a GPU in this process"]
    if layout.masked_caches:
        size = layout.position_bytes(layout.masked_caches)
        cost = (
            f"copies the filled part of their caches, and so moves {3 * size:,} bytes for each position of each row"
            if layout.decode_has_kv_len
            else f"reads all of max_length however little is filled: {size * layout.max_length:,} bytes for each row, "
            f"where each position needs {size:,}"
        )
        layers = len(layout.masked_caches) // 2
        lines.append(f"{layers} layer(s) decode with TensorRT's attention, because {layout.why_masked}. A token {cost}")
    return lines


def _kind_of(call: DecodeAttention) -> str:
    features = {
        "the norms of queries and keys": call.norm != "none",
        "RoPE": call.rotary_dim,
        f"a window of {call.window}": call.window,
        f"chunks of {call.chunk}": call.chunk,
        "a soft cap": call.softcap,
        "sinks": call.has_sinks,
    }
    heads = f"{call.heads} heads of {call.head_dim} on {call.kv_heads} KV head(s)"
    return ", ".join([heads, *(name for name, is_used in features.items() if is_used)])
