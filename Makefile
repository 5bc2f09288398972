PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench support samples

setup: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[all]"
	touch $@

demo: setup
	$(BIN)/python examples/classify_photo.py

test: setup
	$(BIN)/pytest -q -n auto --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.inference unseen --save build/float32.json
	$(BIN)/python -m benchmarks.inference unseen --precision int8 --save build/int8.json
	$(BIN)/python -m benchmarks.inference pools --save build/Pools.json
	$(BIN)/python -m benchmarks.chart build/float32.json build/int8.json build/Pools.json

samples: setup
	$(BIN)/lowtide conformance --suite pytorch

support: setup
	$(BIN)/lowtide conformance --cases 200 --markdown docs/support.md
