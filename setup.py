"""Drives the CMake build in csrc/. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # The Makefile compiles afterwards, with tools that outlive pip's build environment.
        if self.editable_mode and os.environ.get("TRT_COLLECTIVES_SKIP_CPP") == "1":
            return
        package = Path(self.get_ext_fullpath("trt_collectives._cpp")).parent.resolve()
        sources = Path(__file__).parent.resolve() / "csrc"
        # A folder that lasts, so that a checkout's builds are incremental.
        build = str(sources.parent / "build" / "product") if self.editable_mode or self.inplace else self.build_temp
        configure = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
        # The folder may remember tools from a build environment that pip has since deleted.
        configure += ["-UCMAKE_MAKE_PROGRAM", "-Upybind11_DIR"]
        configure += os.environ.get("CMAKE_ARGS", "").split()
        self.spawn(["cmake", "-S", str(sources), "-B", build, *configure])
        self.spawn(["cmake", "--build", build])
        self.spawn(["cmake", "--install", build, "--prefix", str(package)])


setup(
    ext_modules=[Extension("trt_collectives._cpp", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
