PYTHON ?= python3
BIN := .venv/bin
# The release that the published figures come from. `make TORCH=torch ...` takes the newest.
TORCH ?= torch==2.13.0

# Compile only the modules that are imported, once, and not every module at install or at each start.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint install

train: install
	$(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no training/ppo.py $(ARGS)

# Freed tensors are reused, and not returned to the kernel and faulted in again.
test: export MALLOC_MMAP_THRESHOLD_ := 1073741824
test: export MALLOC_TRIM_THRESHOLD_ := 1073741824
test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
