PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
DEMO := runs/demo

# Installing compiles nothing, so each module is compiled when it is first used, and that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-dev demo docs lint pytest test test-all test-lowest

install: .venv/installed
install-dev: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.py constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: setup.py constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev,docs]'
	touch $@ .venv/installed

demo: .venv/installed
	$(BIN)/finetune train --model sentence-transformers/all-MiniLM-L6-v2 --train examples/data/tickets.csv --output $(DEMO) --overwrite
	@$(BIN)/finetune predict $(DEMO) examples/data/new_tickets.csv > $(DEMO)/predictions.jsonl
	@echo; echo "Predictions for examples/data/new_tickets.csv:"
	@tail -n +2 examples/data/new_tickets.csv | paste $(DEMO)/predictions.jsonl -

# Any warning, such as for a broken link, fails the build.
docs: .venv/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

pytest: .venv/installed-dev
	$(BIN)/$(PYTEST) --usual

test: lint pytest

test-all: lint
	$(BIN)/$(PYTEST)

# The suite with the lowest versions that setup.py admits. It needs uv, and several GB for torch.
LOWEST ?= $(HOME)/.cache/finetune-lowest
test-lowest:
	uv venv --quiet --seed --allow-existing --python $(PYTHON) $(LOWEST)
	uv pip compile --quiet --python $(LOWEST) --upgrade --resolution lowest-direct --extra excel --extra lora setup.py --output-file $(LOWEST)/pins.txt
	uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	$(LOWEST)/bin/$(PYTEST)
