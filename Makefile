PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench support

setup: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[all]"
	touch $@

demo: setup
	$(BIN)/python examples/classify_photo.py

test: setup
	$(BIN)/pytest -q -n auto

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.inference

support: setup
	$(BIN)/lowtide conformance --cases 200 --markdown docs/support.md
