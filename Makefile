PYTHON ?= $(shell .ci/python)
BIN := .venv/bin
WORKERS ?= 2
NAME ?= encoding
DATA ?= $(or $(WARDROUND_DATA),../shared/data)

.PHONY: demo test lint bench

demo: .venv/ready
	$(BIN)/wardround demo --overwrite

test: .venv/ready
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python -m benchmarks $(NAME) --data $(DATA)

.venv/ready: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
