PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pyproject.toml allows a range. This is the version that the tests and the published figures use.
TORCH := torch==2.13.0

.PHONY: demo test lint wheel-check

demo: $(VENV)/.installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: $(VENV)/.dev-installed
	bash .ci/check-wheel $(abspath $(BIN)/python)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
