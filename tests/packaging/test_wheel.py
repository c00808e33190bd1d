"""What `make wheel` leaves in dist/, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.launch import ENVIRONMENT, ROOT

DIST = ROOT / "dist"


@pytest.fixture
def wheel():
    [path] = DIST.glob("*.whl")
    return path


def test_the_wheel_holds_the_product_and_no_fake(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.removeprefix("trt_collectives/") for name in archive.namelist()}
        library = archive.read("trt_collectives/lib/libtrt_collectives.so")
    assert {"py.typed", "_cpp.pyi", "include/trt_collectives.h"} <= names
    assert not [name for name in names if "test" in name or "fake" in name] and b"fake_set" not in library
    assert not [name for name in names if "NvInfer" in name]
    [sdist] = DIST.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if re.search(r"\.so$|/tests/|NvInfer", name)]
        assert any(name.endswith("/csrc/tensorrt_headers.cmake") for name in archive.getnames())


def test_installed_it_finds_nccl_and_runs_the_demo(wheel, tmp_path):
    """The other packages are this environment's, linked in, to spare a second copy of several gigabytes."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    own = Path(sysconfig.get_path("purelib"))
    packages = tmp_path / own.relative_to(sys.prefix)
    for package in own.iterdir():
        if "trt_collectives" not in package.name and package.name != "__pycache__":
            (packages / package.name).symlink_to(package)
    environment = {
        name: value
        for name, value in (os.environ | ENVIRONMENT).items()
        if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }

    def output_of(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    output_of(tmp_path / "bin" / "python", "-m", "pip", "install", "--no-deps", wheel)
    libraries = output_of(shutil.which("ldd"), packages / "trt_collectives" / "lib" / "libtrt_collectives.so")
    assert "nvidia/nccl/lib/libnccl.so.2" in libraries and "nvidia/cu13/lib/libcudart.so.13" in libraries
    assert "auto picks" in output_of(tmp_path / "bin" / "trt-collectives", "doctor")
    assert output_of(tmp_path / "bin" / "python", "-m", "trt_collectives", "demo").count(": ok") == 2
