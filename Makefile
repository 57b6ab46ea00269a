PYTHON ?= python3
BIN := .venv/bin
ARGS ?=
LATEST ?= .venv/latest
LATEST_TESTS ?= tests/clipping tests/queries tests/distributed tests/gpu tests/test_training.py
INSTALL ?= $(BIN)/python -m pip install

.PHONY: run test lint gpu latest

run: .venv/package
	$(BIN)/fedsketch run $(ARGS)

# Three workers suit two cores: one starts the engines, and waits for them half the time.
test: .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# fedsketch doctor, then every GPU test and benchmark, with the Python that is on the path. It installs nothing.
gpu:
	$(PYTHON) -m experiments.gpu $(ARGS)

# The clipper's and training's tests with no pins, as a user installs today. Torch's CUDA build takes some 6 GB.
latest: | .venv/tools
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) $(LATEST)
	$(BIN)/uv pip install --quiet --python $(LATEST) --upgrade --editable '.[text]' hypothesis pytest
	$(LATEST)/bin/fedsketch doctor
	OMP_NUM_THREADS=1 $(LATEST)/bin/python -m pytest -m 'not engine' $(LATEST_TESTS) $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml requirements-dev.txt | .venv/bin/pip
	$(INSTALL) --quiet --constraint requirements-dev.txt --editable '.[mpi]'
	touch $@

.venv/tools: .venv/package
	$(INSTALL) --quiet --requirement requirements-dev.txt
	touch $@
