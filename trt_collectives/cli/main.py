"""Parses the command line and reports errors in one line."""

import argparse
import sys
from collections.abc import Sequence

from trt_collectives.cli import demo, doctor, explain
from trt_collectives.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="trt-collectives", description="Multi-GPU inference for Torch-TensorRT.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in (("demo", demo), ("explain", explain), ("doctor", doctor)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"trt-collectives {arguments.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
