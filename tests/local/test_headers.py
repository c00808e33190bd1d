"""Where the build takes TensorRT's headers from. A server on this host stands in for NVIDIA's release."""

import functools
import hashlib
import http.server
import io
import re
import tarfile
import threading
from pathlib import Path

import pytest

from tests.support.launch import ROOT, TOOLS, run

SOURCE = (ROOT / "csrc" / "tensorrt_headers.cmake").read_text()
[PIN] = re.findall(r"\b[0-9a-f]{64}\b", SOURCE)
HEADERS = {"NvInfer.h": b"// the interface\n", "NvInferVersion.h": b"#define TRT_MAJOR_ENTERPRISE 11\n"}
UNSET = dict.fromkeys(
    [
        "TENSORRT_ROOT",
        *(f"TRT_COLLECTIVES_{name}" for name in ("DOWNLOAD_HEADERS", "HEADERS_ARCHIVE", "REQUIRE_PLUGINS")),
    ],
    "",
)


def hash_of(headers):
    listing = "".join(f"{hashlib.sha256(headers[name]).hexdigest()}  {name}\n" for name in sorted(headers))
    return hashlib.sha256(listing.encode()).hexdigest()


class Host:
    """A checkout on a machine with no headers and no driver, until a test adds them."""

    def __init__(self, folder, url, requests):
        self.folder, self.url, self.requests = folder, url, requests
        self.archive = folder / "release.tar.gz"
        self.script = folder / "csrc" / "tensorrt_headers.cmake"
        self.write(self.script, SOURCE.replace(PIN, hash_of(HEADERS)))
        # Twice, as the tests' build does.
        self.write(
            folder / "csrc" / "CMakeLists.txt",
            "cmake_minimum_required(VERSION 3.24)\nproject(headers NONE)\n" + "include(tensorrt_headers.cmake)\n" * 2,
        )
        self.set_driver(False)
        self.publish(HEADERS)

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def set_driver(self, works):
        self.write(program := self.folder / "bin" / "nvidia-smi", f"#!/bin/sh\nexit {0 if works else 9}\n")
        program.chmod(0o755)

    def install(self, version_line):
        folder = self.folder / "system" / "opt" / "tensorrt" / "include"
        self.write(folder / "NvInfer.h", "")
        self.write(folder / "NvInferVersion.h", f"#define {version_line}\n")
        return folder

    def publish(self, headers):
        files = {f"include/{name}": text for name, text in headers.items()} | {"include/cstdint": b"", "README.md": b""}
        with tarfile.open(self.archive, "w:gz") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(f"TensorRT-0123abc/{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))

    def configure(self, **variables):
        """Returns the folder of headers that the build chose, if any."""
        command = ["cmake", "-S", self.folder / "csrc", "-B", self.folder / "build" / "product"]
        command += [f"-DTRT_COLLECTIVES_HEADERS_URL={self.url}", f"-DCMAKE_FIND_ROOT_PATH={self.folder / 'system'}"]
        command += ["-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY", "--no-warn-unused-cli"]
        given = {name if name in UNSET else f"TRT_COLLECTIVES_{name}": str(value) for name, value in variables.items()}
        result = run(command, env=UNSET | given | {"PATH": f"{self.folder / 'bin'}:{TOOLS}", "no_proxy": "*"})
        self.status, self.output = result.returncode, " ".join(result.stdout.split())
        return next(map(Path, re.findall(r"-- TensorRT's headers: (.*)", result.stdout)), None)

    def assert_fails_with(self, problem, **variables):
        for is_required in (0, 1):
            assert self.configure(REQUIRE_PLUGINS=is_required, **variables) is None
            assert self.status == is_required and len(re.findall("CMake (?:Warning|Error)", self.output)) == 1
            assert problem in self.output and "Set TRT_COLLECTIVES_HEADERS_ARCHIVE to a copy of" in self.output
        assert not list(self.folder.glob("build/**/NvInfer*"))


@pytest.fixture
def host(tmp_path):
    folder, requests = tmp_path / "a checkout", []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Host(folder, f"http://127.0.0.1:{server.server_port}/release.tar.gz", requests)
        server.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("has_driver", "choice"), [(True, ""), (False, "1")])
def test_with_a_driver_or_on_request_they_are_downloaded_once(host, has_driver, choice):
    host.set_driver(has_driver)
    folder = host.configure(DOWNLOAD_HEADERS=choice)
    assert contents(folder) == HEADERS and folder.parent == host.folder / "build" and "Warning" not in host.output
    assert host.configure(DOWNLOAD_HEADERS=choice) == host.configure(DOWNLOAD_HEADERS=0) == folder
    assert len(host.requests) == 1

    (folder / "NvInfer.h").write_text("// cut sh")
    assert contents(host.configure(DOWNLOAD_HEADERS=choice)) == HEADERS


@pytest.mark.parametrize(("has_driver", "choice"), [(False, ""), (True, "0")])
def test_otherwise_the_network_is_left_alone(host, has_driver, choice):
    host.set_driver(has_driver)
    host.assert_fails_with("TRT_COLLECTIVES_DOWNLOAD_HEADERS=1 downloads them", DOWNLOAD_HEADERS=choice)
    assert not host.requests


def test_a_misspelt_choice_is_an_error(host):
    host.configure(DOWNLOAD_HEADERS="off")
    assert host.status != 0 and "must be 0 or 1, not 'off'" in host.output


def test_a_failed_download_gives_one_message(host):
    host.archive.unlink()
    host.assert_fails_with("the download failed", DOWNLOAD_HEADERS=1)


@pytest.mark.parametrize("headers", [HEADERS | {"NvInfer.h": b"// changed"}, {"NvInfer.h": HEADERS["NvInfer.h"]}, None])
def test_what_is_not_the_pinned_release_is_refused(host, headers):
    if headers is None:
        host.archive.write_text("<html>Log in to this network</html>")
    else:
        host.publish(headers)
    host.assert_fails_with("the download does not hold the headers of TensorRT", DOWNLOAD_HEADERS=1)
    host.assert_fails_with("does not hold the headers of TensorRT", HEADERS_ARCHIVE=host.archive)


def test_a_local_archive_takes_the_place_of_the_download(host):
    host.set_driver(True)
    host.assert_fails_with("absent.tar.gz does not hold", HEADERS_ARCHIVE="absent.tar.gz")
    assert "nothing else is tried while TRT_COLLECTIVES_HEADERS_ARCHIVE is set" in host.output
    for path in (host.archive, host.archive.name):
        assert contents(host.configure(HEADERS_ARCHIVE=path)) == HEADERS
    assert not host.requests


def test_the_systems_headers_are_used_unless_of_another_major_version(host):
    host.set_driver(True)
    system = host.install("TRT_MAJOR_ENTERPRISE 11")
    assert host.configure() == system and not host.requests
    host.install("NV_TENSORRT_MAJOR 10 //!< TensorRT major version.")
    assert contents(host.configure()) == HEADERS


def test_with_tensorrt_root_nothing_else_is_tried(host):
    host.set_driver(True)
    system = host.install("TRT_MAJOR_ENTERPRISE 11")
    host.assert_fails_with("TENSORRT_ROOT (none) has no include/NvInfer.h", TENSORRT_ROOT="none")
    assert "nothing else is tried while TENSORRT_ROOT is set" in host.output
    host.install("TRT_MAJOR_ENTERPRISE 10")
    assert host.configure(TENSORRT_ROOT=system.parent) == system and not host.requests


def test_the_pin_is_of_the_tensorrt_that_is_installed():
    major, minor = re.search(r"tensorrt-cu13==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text()).groups()
    assert f"set(tensorrt_major {major})\nset(tensorrt_release ${{tensorrt_major}}.{minor})" in SOURCE


def test_the_pin_accepts_the_real_release(host):
    """NVIDIA's packages may word their headers differently, so the repository's are known by git's name for one."""
    for folder in (Path("/usr/local/include"), *ROOT.glob("build/tensorrt-*")):
        headers = {path.name: path.read_bytes() for path in folder.glob("NvInfer*.h")}
        main = headers.get("NvInfer.h", b"")
        if hashlib.sha1(b"blob %d\0%b" % (len(main), main)).hexdigest() == "4f405ae4a6951e3119a04492272eb7333a34eb03":
            break
    else:
        pytest.skip("this machine has no copy of the release's headers")
    host.script.write_text(SOURCE)
    host.publish(headers)
    assert contents(host.configure(HEADERS_ARCHIVE=host.archive)) == headers


def test_the_tests_own_build_never_downloads(host):
    host.set_driver(True)
    tests = (ROOT / "tests" / "cpp" / "CMakeLists.txt").read_text()
    # Its lines up to where it looks for its dependencies, which need no compiler.
    opening = tests[: tests.index("include(${root}/csrc/dependencies.cmake)")].replace("LANGUAGES CXX", "NONE")
    host.write(host.folder / "csrc" / "CMakeLists.txt", f"{opening}include(tensorrt_headers.cmake)\n")
    assert host.configure(DOWNLOAD_HEADERS=1) is None and host.status == 0 and not host.requests
