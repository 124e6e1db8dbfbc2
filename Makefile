PYTHON ?= python3
BIN := .venv/bin
# `make install FAISS=gpu` replaces the CPU wheel, and later commands keep that choice.
FAISS ?= $(if $(wildcard .venv/installed-gpu),gpu,cpu)
INSTALLED := .venv/installed-$(FAISS)

TEST_PROCESSES ?= 2
# One process runs each file, in the order that tests/conftest.py gives them.
PYTEST := $(BIN)/python -m pytest --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder

.PHONY: install install-gensim quickstart test test-all lint docs gpu-check

install: $(INSTALLED)

install-gensim: $(INSTALLED)
	scripts/install-gensim.sh $(BIN)/python

quickstart: $(INSTALLED)
	$(BIN)/python train.py quickstart

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-all: install-gensim
	$(PYTEST) --durations 25

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_settings.py

# This installs nothing, so it needs no network. It uses .venv if that exists, and otherwise $(PYTHON).
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) \
		benchmarks/gpu_check.py $(if $(MODEL),--model '$(MODEL)') $(if $(TASK),--task '$(TASK)') \
		$(if $(CORPUS),--corpus '$(CORPUS)') $(OPTIONS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	rm -f .venv/installed-*
	$(BIN)/python -m pip uninstall --quiet --quiet --yes faiss-cpu faiss-gpu
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,faiss-$(FAISS)]'
	touch $@
