"""Asks TensorRT and NCCL what their documentation leaves open. One GPU is enough.

It runs the engine tests that settle each question, and prints the answers.
"""

import sys

import torch

from tests.support.launch import run

# The question, and the test whose passing means yes.
QUESTIONS = {
    "Does the builder only ever enqueue build-phase plugins, in compiler regions too?": (
        "test_faults.py::test_the_build_does_not_communicate"
    ),
    "Does a plugin with constant inputs run on every call?": (
        "test_order.py::test_a_gathered_weight_is_gathered_on_every_call"
    ),
    "Are identical plugins kept apart?": "test_order.py::test_identical_collectives_are_not_merged",
    "Does the token chain hold the order of independent plugins?": (
        "test_order.py::test_independent_collectives_of_one_size"
    ),
    "Is enqueue called when every result is empty?": "test_ops.py::test_uneven_all_to_all",
    "Do bool, int8 and int64 pass without quantize layers?": "test_ops.py::test_every_op_dtype_and_reduction",
    "Does fp8?": "test_ops.py::test_fp8",
    "Does a failed enqueue return to the caller, in compiler regions too?": (
        "test_faults.py::test_before_connect_and_after_disconnect"
    ),
    "Can a group's first collective be captured, and the communicator freed after?": (
        "test_faults.py::test_a_first_collective_under_capture"
    ),
    "Does the cache's layer ignore only the sequences that write past the end?": (
        "test_caches.py::test_any_batch_and_number_of_tokens"
    ),
    "Do two ranks share one GPU without MPS?": "test_order.py::test_a_group_in_permuted_order",
}


def main():
    if not torch.cuda.is_available():
        return "these questions need a GPU"
    answers = []
    for question, test in QUESTIONS.items():
        command = [sys.executable, "-m", "tests.support.launch", "--ranks", "2", "-q", f"tests/engine/{test}"]
        result = run(command, timeout=1800, env={"CUDA_VISIBLE_DEVICES": "0"} if "share" in question else {})
        answers.append("NO" if result.returncode else "yes" if " passed" in result.stdout else "not tried")
        print(f"{answers[-1]:<10}{question} ({test})", flush=True)
    return int("NO" in answers)


if __name__ == "__main__":
    sys.exit(main())
