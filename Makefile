PYTHON ?= python3
EXPERIMENT ?= experiments/lora/llama-r8
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint format schemas setup

run: $(READY)
	$(BIN)/python run.py $(EXPERIMENT)

test: lint
	$(BIN)/python -m pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	@if command -v actionlint >/dev/null; then actionlint; else echo 'No actionlint: workflows not linted.'; fi

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: $(READY)
	$(BIN)/python -m schemas.generate

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "adapterbench needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
