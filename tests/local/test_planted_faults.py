"""Shows that the protocol's tests can fail: each fault is planted in a copy of the kernel's source, and is caught."""

import pytest

from tests.support.launch import CPP_BUILD, ROOT, run

pytestmark = pytest.mark.slow

KERNELS = ROOT / "csrc" / "kernels"
WRONG_OR_LATE = ("expected std::abs(got[i] - want[i])", "the deadline passed")
FLIP = "fetch_add(call.mailboxes.parity, blockIdx.x == 0 ? (1u << 31) - (gridDim.x - 1) : 1)"
BUFFER = "parity * call.mailboxes.buffer_packets"

# The file, the right text, the faulty text, the test that must catch it, and what that may say.
FAULTS = {
    "one buffer": ("mailbox.cuh", BUFFER, "0", "peers_a_whole_call_ahead", WRONG_OR_LATE),
    "offsets that depend on size": (
        "mailbox.cuh",
        BUFFER,
        "parity * call.mailboxes.ranks * call.epilogue.elements / 4",
        "peers_a_whole_call_ahead",
        WRONG_OR_LATE,
    ),
    "no clearing": ("mailbox.cuh", "if (sender(i) >= 0) clear(", "if (false) clear(", "changing_sizes", WRONG_OR_LATE),
    "one word tested": ("mailbox.cuh", " && packet.words[1] != kEmptyWord", "", "changing_sizes", WRONG_OR_LATE),
    "no swap of the sentinel": ("mailbox.cuh", "? kEmptyWord - 1 :", "? kEmptyWord :", "no_value_is", WRONG_OR_LATE),
    "a parity for each block": (
        "mailbox.cuh",
        FLIP,
        "(fetch_add(call.mailboxes.parity, 1u << 10 * (blockIdx.x % 3)) >> 10 * (blockIdx.x % 3) << 31)",
        "changing_sizes",
        WRONG_OR_LATE,
    ),
    "no barrier after the parity": ("mailbox.cuh", "__syncthreads();", "", "changing_sizes", WRONG_OR_LATE),
    "a partial warp": (
        "all_reduce.cu",
        "blocks, geometry.threads,",
        "blocks, geometry.threads - 1,",
        "any_row_width",
        ("only some threads reached",),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    name, right, faulty, test, symptoms = FAULTS[fault]
    (tmp_path / "kernels").mkdir()
    for file in ("all_reduce.cu", "mailbox.cuh"):
        source = (KERNELS / file).read_text()
        assert file != name or source.count(right) == 1
        (tmp_path / "kernels" / file).write_text(source.replace(right, faulty) if file == name else source)

    # The faulty object comes first, so the linker leaves the right one in its archive.
    program, source = tmp_path / "tests", tmp_path / "kernels" / "all_reduce.cu"
    compile_flags, link_flags = (f"@{CPP_BUILD}/planted_fault_{step}.txt" for step in ("compile", "link"))
    for command in (
        ["c++", f"-I{tmp_path}", compile_flags, "-c", "-x", "c++", source, "-o", tmp_path / "kernel.o"],
        ["c++", tmp_path / "kernel.o", link_flags, "-o", program],
    ):
        assert (built := run(command)).returncode == 0, built.stdout

    result = run([program, tmp_path, f"protocol_{test}"], env={"TRT_COLLECTIVES_TEST_DEADLINE": "1.5"})
    assert result.returncode != 0 and any(symptom in result.stdout for symptom in symptoms), result.stdout
