# Every target sets up .venv first. With PYTHON=python3 it uses that interpreter as it is and installs nothing.

VENV := .venv
TORCH ?= torch==2.13.0
ifndef PYTHON
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/.installed
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
endif

.PHONY: build test lint sanitize

$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet "$(TORCH)" numpy ninja pybind11 "setuptools>=77"
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

build: $(SETUP)
	$(PYTHON) setup.py --quiet build_ext --inplace

# The test processes: `auto` is one a core, and 0 keeps the tests in pytest's own.
WORKERS ?= auto
# Passive, or idle OpenMP threads spin on the cores that the other test processes need.
PYTEST = OMP_WAIT_POLICY=passive $(PYTHON) -m pytest --quiet --numprocesses=$(WORKERS) --maxprocesses=4

# The libraries that `accelerate` is tested against, in a folder that only those tests put on the path.
.PHONY: peers
peers: build/peers/.installed
build/peers/.installed: tests/integrations/requirements.txt | $(SETUP)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

test: export FASTCTR_REQUIRE_PEERS := $(if $(SETUP),1,$(FASTCTR_REQUIRE_PEERS))
test: build $(if $(SETUP),peers)
	$(PYTEST) $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' | xargs clang-format --dry-run --Werror

# The kernel tests on a second copy of the package, built with AddressSanitizer and UBSan. Its 16-lane code runs
# on any AVX2 processor. Python is not instrumented, so the runtime is preloaded, with the library it intercepts.
SANITIZED := build/sanitize
sanitize: $(SETUP)
	FASTCTR_SANITIZE=1 FASTCTR_AVX512_ON_AVX2=1 FASTCTR_CUDA=0 LDFLAGS=-fsanitize=address,undefined \
	  $(PYTHON) setup.py --quiet build --build-lib $(SANITIZED)/lib build_ext --build-temp $(SANITIZED)/temp
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2:quarantine_size_mb=16 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(PYTEST) tests/ops -m "kernel and not thorough" --capture=sys --library-in=$(SANITIZED)/lib $(ARGS)

.PHONY: docs wheels torch-check install-check clang-check aarch64-check

docs: $(SETUP)
	$(PYTHON) -m mkdocs build --quiet --strict

# A manylinux wheel for each Python, in dist/. ARGS may name the versions, as in ARGS="3.11 3.12".
wheels: $(SETUP)
	$(if $(SETUP),$(PYTHON) -m pip install --quiet auditwheel patchelf wheel)
	$(PYTHON) -m tools.wheels $(ARGS)

# The op, layer and model tests under other releases of torch, all on the library that `make build` compiled.
TORCHES ?= torch==2.11.* torch
torch-check: build
	$(PYTHON) -m tools.torch_check $(foreach torch,$(TORCHES),"$(torch)")

install-check: $(SETUP)
	$(PYTHON) -m tools.install_check

CLANG ?= clang++
clang-check: $(SETUP)
	CXX=$(CLANG) FASTCTR_CUDA=0 \
	  $(PYTHON) setup.py --quiet build --build-lib build/clang/lib build_ext --build-temp build/clang/temp
	$(PYTEST) --library-in=build/clang/lib $(or $(ARGS),tests/ops -m "kernel and not thorough")

# Emulation is slow, so by default this takes the one test that gives every op every dtype.
aarch64-check: $(SETUP)
	PYTHON=$(PYTHON) TORCH="$(TORCH)" tools/aarch64_check.sh \
	  $(or $(ARGS),tests/ops/test_layouts.py::test_random_shapes_and_layouts -m "not thorough")

.PHONY: demo bench

demo: build
	$(PYTHON) -m fastctr bench --quick
	PYTHONPATH=. $(PYTHON) examples/train_synthetic.py

bench: build
	$(PYTHON) -m fastctr bench --compile --json benchmarks/results/cpu.json --chart docs/images/ops.png

.PHONY: cute cuda-check cuda12-check gpu-check

# CuTe's headers, which the emulator's fragment layouts are tested against.
cute: build/cutlass/.installed
build/cutlass/.installed: | $(SETUP)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) nvidia-cutlass==4.2.0.0
	touch $@

cuda-check: export FASTCTR_REQUIRE_CUTE := $(if $(SETUP),1,$(FASTCTR_REQUIRE_CUTE))
cuda-check: build $(if $(SETUP),cute)
	$(PYTHON) -m tools.cuda_check $(ARGS)

# The oldest nvcc that torch is built with. PyPI has only its assembler, so it comes from conda-forge.
NVCC_12 := build/nvcc-12.6
$(NVCC_12)/bin/nvcc:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(NVCC_12) --override-channels --channel conda-forge \
	  cuda-nvcc-tools=12.6 cuda-nvcc-dev_linux-64=12.6 cuda-cudart-dev=12.6

cuda12-check: $(NVCC_12)/bin/nvcc
	PATH="$(CURDIR)/$(NVCC_12)/bin:$$PATH" python3 -m tools.cuda_check nvcc

# This one never sets up .venv, whose torch may have no CUDA: it takes the python3 that you have.
gpu-check: PATH := $(if $(SETUP),$(patsubst $(CURDIR)/$(VENV)/bin:%,%,$(PATH)),$(PATH))
gpu-check:
	$(if $(SETUP),python3,$(PYTHON)) -m tools.gpu_check $(ARGS)
