"""A folder of small distributions with the names, versions and requirements of those that a GPU host installs.

Full TensorRT is a download of gigabytes, which its sdist's build backend makes. Here that backend makes an empty wheel.
"""

import io
import tarfile
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement

from tests.support.launch import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TENSORRT = "11.1.0.106"
# From the metadata of torch-tensorrt 2.14.0. No distribution among them is called `tensorrt`.
TORCH_TENSORRT_REQUIRES = [
    "torch<2.15.0,>=2.14.0",
    *(f"tensorrt-cu13{part}<11.2.0,>=11.1.0" for part in ("", "-bindings", "-libs")),
]
TENSORRT_PROJECT = f"""
[build-system]
requires = ["setuptools>=61.0", "wheel"]
build-backend = "setuptools.build_meta"
[project]
name = "tensorrt_cu13"
version = "{TENSORRT}"
dependencies = ["tensorrt_cu13_libs=={TENSORRT}", "tensorrt_cu13_bindings=={TENSORRT}"]
"""
LIBRARIES_PROJECT = '[build-system]\nrequires = ["wheel-stub"]\nbuild-backend = "wheel_stub.buildapi"\n'
BACKEND = """
import glob, shutil
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    [name] = glob.glob("*.whl")
    shutil.copy(name, wheel_directory)
    return name
"""


def wheel(folder, name, version, *, requires=(), extras=(), files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [*(f"Requires-Dist: {each}" for each in requires), *(f"Provides-Extra: {each}" for each in extras)]
    about = {"METADATA": "\n".join(fields), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true", "RECORD": ""}
    contents = (files or {}) | {f"{stem}.dist-info/{file}": text for file, text in about.items()}
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, content in contents.items():
            archive.writestr(file, content)
    return path


def sdist(folder, name, files):
    with tarfile.open(folder / f"{name}-{TENSORRT}.tar.gz", "w:gz") as archive:
        for file, content in files.items():
            entry = tarfile.TarInfo(f"{name}-{TENSORRT}/{file}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def fill(folder):
    extras = PROJECT["project"]["optional-dependencies"]
    wanted = [
        *PROJECT["build-system"]["requires"],
        *PROJECT["project"]["dependencies"],
        *extras["demo"],
        *extras["dev"],
    ]
    for requirement in map(Requirement, wanted):
        installed = metadata.distribution(requirement.name)
        # setuptools is the real one, since it builds this package.
        kept = installed.files if requirement.name == "setuptools" else []
        files = {str(file): file.read_binary() for file in kept if file.suffix != ".pyc"}
        wheel(folder, requirement.name, installed.version, extras=requirement.extras, files=files)

    wheel(folder, "torch-tensorrt", "2.14.0", requires=TORCH_TENSORRT_REQUIRES)
    wheel(folder, "tensorrt-cu13-bindings", TENSORRT)
    wheel(folder, "wheel", "0.46.0")
    wheel(folder, "wheel-stub", "0.5.0", files={"wheel_stub/__init__.py": "", "wheel_stub/buildapi.py": BACKEND})
    sdist(folder, "tensorrt_cu13", {"pyproject.toml": TENSORRT_PROJECT.encode(), "tensorrt/__init__.py": b""})
    libraries = wheel(folder, "tensorrt-cu13-libs", TENSORRT)
    files = {"pyproject.toml": LIBRARIES_PROJECT.encode(), libraries.name: libraries.read_bytes()}
    sdist(folder, "tensorrt_cu13_libs", files)
    libraries.unlink()
