"""Reads the launches out of a plan from TensorRT-RTX's builder.

A plan holds them as text: for each profile the declarations of its tensors, and then a block ``main { ... }`` with a
step on each line. That text is not documented, so this holds for the pinned version alone.
"""

import math
import re
from typing import NamedTuple

_PROGRAM = re.compile(rb"\n *main \{\n(.*?)\n\}", re.DOTALL)
_DECLARATION = re.compile(
    r'^ *(?:sub_)?tensor=\{ (?:base="([^"]*)" )?.*?dims=\{([^}]*)\}.*? name="([^"]*)".* type=(\w+)'
)
_SCRATCH = re.compile(r'dims=\{ (\d+) \} is_scratchspace=1 .*? region="([^"]*)"')
_STEP = re.compile(r'^ *(\w+)=\{ name=(?:"([^"]*)"|(\S+))(.*)')
_ARGUMENTS = re.compile(r' (?:input|output|input_args|output_args)=\{((?:\s*"[^"]*")*)')
_BYTES = {"bool": 1, "fp8_e4m3": 1, "int8": 1, "half": 2, "bf16": 2, "float": 4, "int32": 4, "int64": 8}
# These run on the host, or only order streams.
_NO_LAUNCH = ("shape_call", "signal", "wait")
# What a generated kernel's name lists if it only moves data.
_MOVES = {"Slic", "Tran", "Resh", "Move", "Conc", "Repl"}


class Operand(NamedTuple):
    # For a view, that of the tensor behind it.
    name: str
    # None stands for a size that is not a constant.
    sizes: tuple
    itemsize: int

    def bytes(self, batch):
        """In decode, the only size that varies is the batch."""
        return math.prod(batch if size is None else size for size in self.sizes) * self.itemsize


class Launch(NamedTuple):
    # "function" for a generated kernel, "fully_connected", "comm_allreduce", "copy", or the name of one of our plugins.
    kind: str
    name: str
    operands: tuple = ()

    @property
    def fused(self):
        """The ops that a generated kernel has, in four letters each."""
        return re.findall(r"[A-Z][a-z]*", self.name.removeprefix("__myl_")) if self.name.startswith("__myl_") else []

    @property
    def short_name(self):
        """The same in every layer."""
        return self.name.removeprefix("__myl_")[:48] if self.kind in ("function", "Collective") else self.kind

    @property
    def is_copy(self):
        return self.kind == "copy" or (bool(self.fused) and set(self.fused) <= _MOVES)


class Program(NamedTuple):
    launches: list
    # How often one stream waits for another.
    waits: int
    # That the library's matrix products are given, whatever their sizes. Those of different streams do not share it.
    scratch_bytes: int


def programs_in(plan):
    """One for each profile. The others in a plan compute shapes on the host."""
    programs, start = [], 0
    for found in _PROGRAM.finditer(plan):
        declarations, start = plan[start : found.start()].decode(errors="replace"), found.end()
        steps = [step for line in found[1].decode(errors="replace").splitlines() if (step := _STEP.match(line))]
        if any(step[1] == "fully_connected" or step[1] == "function" for step in steps):
            tensors = _tensors_in(declarations)
            launches = [_launch(step, tensors) for step in steps if step[1] not in _NO_LAUNCH]
            waits = sum(step[1] == "wait" for step in steps)
            programs.append(Program(launches, waits, _scratch_in(declarations)))
    assert programs, "the plan has no launches as text; has the builder's version changed?"
    return programs


def _tensors_in(text):
    tensors = {}
    for found in filter(None, map(_DECLARATION.match, text.splitlines())):
        base, sizes, name, dtype = found.groups()
        sizes = tuple(int(size) if size.isdigit() else None for size in re.findall(r'"[^"]*"|\d+', sizes))
        tensors[name] = Operand(base or name, sizes, _BYTES[dtype]) if dtype in _BYTES else None
    return tensors


def _scratch_in(text):
    regions = {}
    for size, region in _SCRATCH.findall(text):
        regions[region] = max(regions.get(region, 0), int(size))
    return sum(regions.values())


def _launch(step, tensors):
    names = dict.fromkeys(name for names in _ARGUMENTS.findall(step[4]) for name in re.findall(r'"([^"]*)"', names))
    return Launch(step[1], step[2] or step[3], tuple(tensors[name] for name in names if tensors.get(name)))
