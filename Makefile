PYTHON ?= python3
# cpu or gpu: which faiss wheel to install. An environment keeps its choice until FAISS names the other.
FAISS ?= $(if $(wildcard .venv/.ready-gpu),gpu,cpu)
OTHER := $(filter-out $(FAISS),cpu gpu)
BIN := .venv/bin
READY := .venv/.ready-$(FAISS)
# Development pins torch; the package itself accepts 2.6 or later. faiss-gpu needs CUDA 12, which torch left at 2.11.
TORCH := $(if $(filter gpu,$(FAISS)),2.10.0,2.13.0)

ifneq ($(words $(OTHER)),1)
$(error FAISS must be cpu or gpu, not "$(FAISS)")
endif

.PHONY: train demo mnist test lint install gpu-check

# One click of each of its 943 users is too little evidence to tell good models apart.
train: $(READY)
	$(BIN)/python -m mindrec.train --data movielens --test-clicks 5

demo: $(READY)
	$(BIN)/python -m mindrec demo

mnist: $(READY)
	$(BIN)/python -m capsnet_core.mnist

test: $(READY)
	$(BIN)/python -m pytest

gpu-check: $(READY)
	$(BIN)/python pipelines/gpu_check.py $(if $(TOY),--toy)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: $(READY)

# Both faiss wheels hold the same files, so removing one would break the other: when switching, both go first.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	if $(BIN)/python -m pip show --quiet faiss-$(OTHER) 2>/dev/null; then \
		$(BIN)/python -m pip uninstall --quiet --yes faiss-cpu faiss-gpu; \
	fi
	rm -f .venv/.ready-$(OTHER)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[$(FAISS),serve,postgres,text,onnx,dev]"
	touch $@
