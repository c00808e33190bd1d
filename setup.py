"""Drives the CMake build in csrc/. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithCMake(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("trt_collectives._native")).parent.resolve()
        sources = Path(__file__).parent.resolve() / "csrc"
        configure = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
        configure += os.environ.get("CMAKE_ARGS", "").split()
        self.spawn(["cmake", "-S", str(sources), "-B", self.build_temp, *configure])
        self.spawn(["cmake", "--build", self.build_temp])
        self.spawn(["cmake", "--install", self.build_temp, "--prefix", str(package)])


setup(
    ext_modules=[Extension("trt_collectives._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
