# Each target makes the virtual environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin

.PHONY: install quickstart ui test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("lit_tidegsa needs Python 3.11 or later: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# One run at a time on each GPU, or WORKERS at a time on the CPU.
quickstart: install
	$(BIN)/tidegsa sweep sweeps/quickstart.yaml \
		--workers $$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or $(WORKERS))')

ui: install
	$(BIN)/tidegsa ui

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses $(WORKERS) --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
