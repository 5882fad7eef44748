# Every target sets up .venv first. With PYTHON=python3 it uses that interpreter as it is and installs nothing.

VENV := .venv
TORCH ?= torch==2.13.0
ifndef PYTHON
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/.installed
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
endif

.PHONY: build test

$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet "$(TORCH)" numpy ninja pybind11 "setuptools>=77"
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

build: $(SETUP)
	$(PYTHON) setup.py --quiet build_ext --inplace

test: build
	$(PYTHON) -m pytest

.PHONY: demo bench

demo: build
	$(PYTHON) -m fastctr bench --quick
	PYTHONPATH=. $(PYTHON) examples/train_synthetic.py

bench: build
	$(PYTHON) -m fastctr bench --compile --json benchmarks/results/cpu.json --chart benchmarks/results/cpu.png
