PYTHON ?= python3
# cpu or gpu: which faiss wheel to install.
FAISS ?= cpu
BIN := .venv/bin
READY := .venv/.ready-$(FAISS)

.PHONY: train mnist test lint install

train: $(READY)
	$(BIN)/python -m mindrec.train --data movielens

mnist: $(READY)
	$(BIN)/python -m capsnet_core.mnist

test: $(READY)
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

# Development pins torch; the package itself accepts 2.6 or later.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[$(FAISS),serve,onnx,dev]"
	touch $@
