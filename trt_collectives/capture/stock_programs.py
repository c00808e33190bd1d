"""What can still be learned of a program that torch exported without us."""

import ast
import linecache
import re
from collections.abc import Iterator

from torch.export import ExportedProgram

from trt_collectives.capture.model_state import AS_BUFFER
from trt_collectives.errors import CaptureError
from trt_collectives.graph import assumptions, queries

_FRAME = re.compile(r'File "(.+?)", line (\d+), in \w+\n +(.*)')


def refuse_lost_assignments(program: ExportedProgram) -> None:
    """torch drops them without a trace. But nodes name their lines, and the model's source may still be there."""
    signature = program.graph_signature
    # Earlier releases left no note in a program of static shapes.
    if assumptions.is_noted(program.graph_module) or any(name.endswith(AS_BUFFER) for name in signature.buffers):
        return
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    constants = {_last(name) for node, name in signature.inputs_to_lifted_tensor_constants.items() if node in used}
    weights = set(map(_last, (*signature.buffers, *signature.parameters)))
    traces = {node.meta.get("stack_trace") or "" for node in queries.all_nodes(program.graph_module)}
    lines: dict[str, set[int]] = {}
    for file, line, text in {frame for trace in traces for frame in _FRAME.findall(trace)}:
        if queries.is_users_file(file) and linecache.getline(file, int(line)).strip() == text.strip():
            lines.setdefault(file, set()).add(int(line))
    for file in sorted(lines):
        for statement in _executed(ast.parse("".join(linecache.getlines(file))), lines[file]):
            for name, is_whole, accumulates in _assigned_by(statement):
                if (is_whole and name in constants) or (accumulates and name not in weights):
                    raise CaptureError(
                        f"the model assigns to {name} at {file}:{statement.lineno}, which torch.export.export has "
                        "left out of the program; export it with trt_collectives.export"
                    )


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _executed(tree: ast.AST, lines: set[int]) -> Iterator[ast.stmt]:
    """The statements of each block of a function in which one of the lines is, up to any that may leave it."""
    for owner in ast.walk(tree):
        for block in (getattr(owner, name, None) for name in ("body", "orelse")):
            if isinstance(owner, ast.Module | ast.ClassDef) or not isinstance(block, list) or not block:
                continue
            inside = [line for line in lines if block[0].lineno <= line <= block[-1].end_lineno]
            for statement in block if inside else ():
                yield statement
                is_past = (statement.end_lineno or 0) >= max(inside)
                if is_past and any(
                    isinstance(each, ast.Return | ast.Continue | ast.Break) for each in ast.walk(statement)
                ):
                    break


def _assigned_by(statement: ast.stmt) -> Iterator[tuple[str, bool, bool]]:
    """Each attribute of ``self``, whether it is assigned whole, and whether it is an operand of its new value."""
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return
    sums = (node for node in ast.walk(statement) if isinstance(node, ast.BinOp))
    operands = {ast.unparse(operand) for node in sums for operand in (node.left, node.right)}
    for node in ast.walk(statement):
        is_stored = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_stored and (text := ast.unparse(node)).startswith("self."):
            name = _last(re.sub(r"\[.*\]$", "", text) if isinstance(node, ast.Subscript) else text)
            yield name, isinstance(node, ast.Attribute), isinstance(statement, ast.AugAssign) or text in operands
