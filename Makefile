# Most targets first set up .venv and build the kernels. That takes Python 3.11+ and a C++ compiler.

PYTHON ?= python3
PYTEST_ARGS ?=
GPU_CHECK_ARGS ?=

BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find backends/native/src -type f)
COMPILED := $(shell find backends tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: help install demo test lint format docs wheel gpu-check clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p' Makefile | awk -F'|' '{printf "%-16s%s\n", $$1, $$2}'

install: .venv/installed ## Set up .venv, with quantkit editable in it

demo: install ## Quantize the embedded CNN and run it on every backend here
	$(BIN)/quantkit demo

# By default xdist leaves the files with the fewest tests to the end. Those are the longest, so a core would idle.
test: install ## Run the tests; PYTEST_ARGS="-rs --backend native" passes options on
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(PYTEST_ARGS)

lint: install ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(COMPILED)

format: install ## Format Python, C++ and CUDA
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(COMPILED)

docs: install ## Regenerate docs/support.md from the capability matrix
	$(BIN)/quantkit capability-report --format markdown > .venv/support.md
	mv .venv/support.md docs/support.md

wheel: | $(BIN)/pip ## Build a manylinux wheel in dist/, which installs without a compiler
	rm -rf build/wheel
	$(BIN)/python -m pip install auditwheel patchelf
	$(BIN)/python -m pip wheel --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl

gpu-check: ## Prove and time the CUDA backend on a GPU, in the environment of PYTHON=python3
	$(PYTHON) benchmarks/gpu_check.py $(GPU_CHECK_ARGS)

clean: ## Remove .venv and everything built
	rm -rf .venv build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "quantkit needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[onednn,dev]"
	touch $@
