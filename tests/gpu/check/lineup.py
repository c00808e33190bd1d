"""Who is timed, and at which sizes."""

from tests.gpu.check.findings import Setting

EPILOGUE = "our epilogue"
ADD_AND_NORM = "torch's add and rms_norm"
MEMCPY = "memcpy"
COPY_KERNEL = "a copying kernel"

FUSED = "our fused all-reduce"
NCCL = "NCCL, add, norm"
NCCL_AND_EPILOGUE = "NCCL, our epilogue"
NCCL_NO_WINDOW = "NCCL_SYM_NOWIN_ENABLE=1, add, norm"
TORCH_ONE_SHOT = "torch's one-shot, add, norm"
TORCH_TWO_SHOT = "torch's two-shot, add, norm"
VLLM = "vLLM"
FLASHINFER = "FlashInfer"
OTHER_PEERS = (NCCL_NO_WINDOW, TORCH_ONE_SHOT, TORCH_TWO_SHOT, VLLM, FLASHINFER)

# Our kernel without the size rule: whether it takes two shots, and whether it clears with a store.
VARIANTS = {
    "one-shot": (False, False),
    "two-shot": (True, False),
    "one-shot, clearing by store": (False, True),
    "two-shot, clearing by store": (True, True),
}

WIDTHS = (4096, 8192)
BANDWIDTH_TOKENS = 8192
TOKENS = {
    Setting.EPILOGUE: (1, 8, 32, 128, 512, 2048, BANDWIDTH_TOKENS),
    Setting.STREAMS: (1, 2, 4, 8, 16, 32, 64, 128),
    Setting.PROCESSES: (1, 16, 128),
    Setting.GPUS: (1, 2, 4, 8, 16, 32, 64, 128),
}
SIZES_ON_THE_FAKE = [(1, 64), (5, 128)]
ELEMENT_BYTES = 2

ATTENTION = "our attention"
TORCH_ATTENTION = "torch's attention"
TORCH_FOLDED_ATTENTION = "torch's, with a group as queries"
# A rank's heads and KV heads.
ATTENTION_HEADS = {Setting.QWEN_ATTENTION: (16, 4), Setting.LLAMA_ATTENTION: (8, 1)}
HEAD_DIM = 128
# The batch and the positions.
ATTENTION_SIZES = [(batch, positions) for positions in (512, 2048, 8192, 32768) for batch in (1, 4, 16)]
ATTENTION_BANDWIDTH_SIZE = 16, 8192
ATTENTION_SIZES_ON_THE_FAKE = [(2, 32)]


def sizes(setting):
    if setting in ATTENTION_HEADS:
        return ATTENTION_SIZES
    return [(tokens, width) for width in WIDTHS for tokens in TOKENS[setting]]


def epilogue_bytes(tokens, width):
    """It reads the sum and the residual, and writes the new residual and the norm."""
    return 4 * tokens * width * ELEMENT_BYTES


def attention_bytes(setting, batch, positions):
    """It reads the keys and the values. A copy of the keys moves as much."""
    return 2 * batch * ATTENTION_HEADS[setting][1] * positions * HEAD_DIM * ELEMENT_BYTES
