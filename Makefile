PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-full test-pocl bench lint

demo: $(VENV)/.has-examples
	$(BIN)/dparrays demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-full: $(VENV)/.has-test $(VENV)/.has-models
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal --full

test-pocl: $(VENV)/.has-test
	PYTHON=$(BIN)/python .ci/test_on_pocl

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 10) <= sys.version_info < (3, 15) or sys.exit("dparrays needs Python 3.10 to 3.14: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The second command adds numba-dpex on the Pythons where pip leaves it out.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV): about 3 GB the first time."
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	$(BIN)/python -m dparrays setup
	@touch $@
