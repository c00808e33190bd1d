"""``make gpu-check``. It needs only torch, and must not import trt_collectives, which needs a newer torch than this."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
