PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test coverage lint docs bench

demo: $(VENV)/installed
	$(BIN)/rvsd sweep configs/noise.toml --out results/noise

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

coverage: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal --cov --cov-report=term-missing:skip-covered

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyrefly check --python-interpreter-path $(BIN)/python

# skmatter, a peer, would pull in an older scikit-learn. It runs on the newest.
bench: $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps skmatter
	$(BIN)/python -m experiments.benchmark

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
