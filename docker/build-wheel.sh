#!/usr/bin/env bash
# Usage: build-wheel.sh VENV OUTPUT
# Builds the wheel with its plugins and installs it. pip keeps the compilers in an environment of their own.
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 VENV OUTPUT" >&2 && exit 2; }
venv="$(realpath "$1")" output="$(realpath -m "$2")"
cd "$(dirname "$0")/.."

TRT_COLLECTIVES_REQUIRE_PLUGINS=1 "$venv/bin/pip" wheel --no-cache-dir --no-deps --wheel-dir "$output" .
"$venv/bin/pip" install --no-cache-dir -c constraints.txt "$output"/trt_collectives-*.whl

# -I keeps this checkout off the path.
"$venv/bin/python" -I - <<'PYTHON'
import sys

from trt_collectives.engine.availability import installed_version
from trt_collectives.runtime.core import plugin_headers_version

headers, installed = plugin_headers_version(), installed_version("tensorrt")
if installed is not None and headers != installed.release[:3]:
    sys.exit(f"the plugins were built for TensorRT {headers}, but {installed} is installed")
PYTHON
