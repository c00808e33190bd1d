# Each target works alone on a fresh clone.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Keeps the traffic of the demo, the tests and the benchmarks on this host.
export GLOO_SOCKET_IFNAME ?= lo
export NCCL_SOCKET_IFNAME ?= lo
export OMPI_MCA_btl_tcp_if_include ?= lo
export PMIX_MCA_ptl_base_if_include ?= lo

HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
FLAVOUR ?= $(if $(HAS_GPU),tensorrt,rtx)
RANKS ?= 2
TEST_RANKS ?= 2,3,4
MARKS = not slow
# Two jobs at once would put too many ranks on a GPU.
TEST_WORKERS ?= $(if $(HAS_GPU),0,2)
MPIRUN = .venv/bin/mpirun --host localhost:$(RANKS) -n $(RANKS) --oversubscribe --bind-to none --allow-run-as-root
BIN = .venv/bin
# The prompt is passed as it was typed, with its quotes and dollar signs.
unexport PROMPT
DEMO_ARGUMENTS = $(if $(CHECKPOINT),--checkpoint $(CHECKPOINT)) $(if $(TOKENS),--tokens $(TOKENS)) \
  $(if $(filter command,$(origin PROMPT)),--prompt='$(subst ','\'',$(value PROMPT))')
CPP_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo demo-on-doubles test test-slow test-quick test-local test-mpi test-gpu gpu-check open-questions lint bench wheel
.PHONY: test-families test-wheel build build-tests clean

demo: build
	$(MPIRUN) $(BIN)/python -m trt_collectives demo $(DEMO_ARGUMENTS)

# The same model's network, run with no GPU through the real plugin and the kernels' source.
demo-on-doubles: build-tests
	$(MPIRUN) $(BIN)/python -m tests.scenarios.checkpoint $(DEMO_ARGUMENTS)

test: test-local test-mpi

test-slow:
	$(MAKE) test MARKS=slow

# What the slow tests trace and run in PyTorch, this also builds.
test-families: build-tests
	TRT_COLLECTIVES_BUILD_FAMILIES=1 $(BIN)/python -m tests.support.launch --ranks 2 -q tests/engine/test_families.py

test-quick: build-tests
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist worksteal -q -m quick
	$(BIN)/python -m tests.support.launch --ranks 2 -q -m quick tests/ranks tests/engine

test-local: build-tests
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist worksteal -m "$(MARKS)"

test-mpi: build-tests
	$(BIN)/python -m tests.support.launch --ranks $(TEST_RANKS) -q -m "$(MARKS)" tests/ranks tests/engine

test-gpu: build-tests
	$(BIN)/python -c "import torch, sys; sys.exit(0 if torch.cuda.is_available() else 'test-gpu needs a GPU')"
	TRT_COLLECTIVES_REQUIRE_PLUGINS=1 $(MAKE) --keep-going test open-questions MARKS=

# Installs nothing. A .venv whose installation failed must not hide the machine's own Python.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" $(PYTHON)) -m tests.gpu.check

open-questions: build-tests
	$(BIN)/python -m tests.gpu.open_questions

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)
	$(BIN)/hadolint docker/Dockerfile

bench: build-tests
	$(BIN)/python -m benchmarks $(BENCH)

wheel: .venv/installed
	rm -rf dist
	$(BIN)/python -m build

test-wheel: wheel
	$(BIN)/pytest tests/packaging

# Ninja would otherwise try to join the job server of `make --jobs`, and report an error.
build: .venv/installed
	MAKEFLAGS= $(BIN)/python setup.py --quiet build_ext --inplace

build-tests: build
	$(BIN)/cmake -S tests/cpp -B build/tests -GNinja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DSHIPPED_LIBRARY=$(CURDIR)/trt_collectives/lib/libtrt_collectives.so $(CMAKE_ARGS)
	MAKEFLAGS= $(BIN)/cmake --build build/tests --target all $(if $(HAS_GPU),gpu_programs)

# pip builds each package in an environment of its own, which TensorRT's need. That is gone afterwards, so our C++ is
# left to the target `build`, whose tools go into .venv: it is compiled once, and incrementally from then on.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit('Python 3.11 or later is needed, as in: make PYTHON=python3.11' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv
	TRT_COLLECTIVES_SKIP_CPP=1 $(BIN)/pip install -c constraints.txt -e ".[$(FLAVOUR),demo,dev]"
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" > .venv/build-requirements.txt
	$(BIN)/pip install -c constraints.txt -r .venv/build-requirements.txt
	touch $@

clean:
	rm -rf build dist *.egg-info trt_collectives/lib trt_collectives/include trt_collectives/*.so
