PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: run test lint gpu

run: .venv/installed
	$(BIN)/fedsketch run $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every GPU test and benchmark, with the Python that is on the path. It installs nothing.
gpu:
	$(PYTHON) -m experiments.gpu $(ARGS)

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
