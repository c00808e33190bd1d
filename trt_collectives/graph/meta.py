"""The keys under which passes leave notes in ``node.meta``. None of them is saved with a program."""

# An emitter's name, or IN_PYTORCH. Without a placement, a node of ours runs in PyTorch, and any other where
# Torch-TensorRT puts it.
PLACEMENT = "trt_collectives.placement"
IN_PYTORCH = "pytorch"
# For the report.
PLACEMENT_REASON = "trt_collectives.placement_reason"
STRATEGY_REASON = "trt_collectives.strategy_reason"
EPILOGUE_REASON = "trt_collectives.epilogue_reason"
# The index of the collective in the program, as messages and reports number it.
SERIAL = "trt_collectives.serial"
# The node runs while a collective is in flight, in the same engine.
OVERLAPS = "trt_collectives.overlaps"
# A later collective needed this one's results, which closed its bucket. That collective may since have moved down into
# a bucket of its own, so without the mark a second run of the pass would form other buckets than the first.
CLOSES_BUCKET = "trt_collectives.closes_bucket"
# On a site: why no engine may take it, from a pass before ``place``.
UNSUPPORTED_REASON = "trt_collectives.unsupported_reason"
# On an all-to-all whose splits come from the data: the most rows that it can receive.
MOST_ROWS = "trt_collectives.most_rows"
# TensorRT may compute the node without its inputs, so it carries no order.
MAY_SKIP_INPUTS = "trt_collectives.may_skip_inputs"
# On a placeholder: the name of the buffer that it stands for while engines are built.
BUFFER = "trt_collectives.buffer"
# On a write-back: why no engine can write to its target in place.
COPY_REASON = "trt_collectives.copy_reason"

# Capture leaves these two in ``node.meta["custom"]``, and the pass ``twin_groups`` removes them.
# On a site: its process group's name, and until when eager PyTorch would have it in flight: until the call's
# "return", until the first "use" of a result, or until the wait for the Work of this number.
STARTED = "trt_collectives.started"
# On a node that only marks the place of a wait: the Work's number, or None for a wait on its operand.
AWAITS = "trt_collectives.awaits"
