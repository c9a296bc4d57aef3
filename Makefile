PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-all test-gpu

install: .venv/installed

# The build backend comes first, so that it too is a pinned version.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt editables hatchling
	$(BIN)/pip install -c constraints.txt --no-build-isolation -e '.[service,worker,dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-all: lint
	$(BIN)/pytest -m 'not gpu'

test-gpu: install
	$(BIN)/pytest -m gpu
