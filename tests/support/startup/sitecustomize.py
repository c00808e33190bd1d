"""Python runs this first in each process that a test starts, since its folder is on their PYTHONPATH."""

import gc
import os
import sys

# Importing torch and exporting make many objects. By default, collections would take a fifth of a short job.
gc.set_threshold(100_000)

# transformers and Torch-TensorRT import these wherever they are installed, which takes seconds.
if "TRT_COLLECTIVES_TEST_QUANTIZERS" not in os.environ:
    sys.modules.update(dict.fromkeys(("compressed_tensors", "modelopt", "torchao")))
