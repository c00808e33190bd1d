"""Python runs this first in each process that a test starts, since its folder is on their PYTHONPATH."""

import gc

# Importing torch and exporting make many objects. By default, collections would take a fifth of a short job.
gc.set_threshold(100_000)
