"""Show where each collective of a saved program will run, and why."""

import argparse
import ast
import warnings
import zipfile
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from trt_collectives.compiler.activation import enable
from trt_collectives.errors import CaptureError, CollectiveError, UsageError
from trt_collectives.formats import archives
from trt_collectives.formats.untrusted import read_program
from trt_collectives.options import Options
from trt_collectives.report.report import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a .pt2 file; no code from it is run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the estimated schedule")
    parser.add_argument(
        "-o", "--option", action="append", default=[], metavar="NAME=VALUE", help="an option of enable, as overlap=True"
    )


def run(arguments: argparse.Namespace) -> int:
    options = dict(map(_parse_option, arguments.option))
    try:
        Options(**options)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from error
    if arguments.svg and arguments.svg.resolve() == arguments.program.resolve():
        raise UsageError("--svg would overwrite the program")
    try:
        report = explain(_load(arguments.program), **options)
        if arguments.svg:
            arguments.svg.write_text(report.to_svg(), encoding="utf-8")
    except (CaptureError, CollectiveError, OSError) as error:
        raise UsageError(error) from error
    print(report.to_json() if arguments.json else report)
    return 0


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"write an option as NAME=VALUE, not {text!r}")
    if name == "skip_passes" and not value.startswith(("[", "(")):
        return name, value.split(",")
    try:
        return name, ast.literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return name, value


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    wrong_kind = f"{path} is not a program saved by torch.export.save or torch_tensorrt.save"
    if not zipfile.is_zipfile(path):
        raise UsageError(wrong_kind)
    try:
        if _holds_engines(path):
            enable()
        with warnings.catch_warnings(action="ignore"):
            return read_program(path)
    except Exception as error:
        raise UsageError(f"{wrong_kind}, or does not load here: {str(error).splitlines()[0]}") from error


def _holds_engines(path: Path) -> bool:
    with archives.opened(path) as archive:
        graphs = [name for name in archive.namelist() if "/models/" in name and name.endswith(".json")]
        return any(b"tensorrt.execute_engine" in archive.read(name) for name in graphs)
