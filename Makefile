PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install demo test test-slow lint wheel constraints

install: .venv/.installed

demo: .venv/.installed
	rm -rf runs/demo
	$(BIN)/revise-vqatd annotate examples/questions.jsonl --output runs/demo

test: .venv/.dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

# Kills, several nodes, the rarer kinds of training, and long chains of jobs.
test-slow: .venv/.dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/.installed
	rm -rf build
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# Pins what is in .venv, but for the CUDA packages, which each build of torch pins itself.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip | sed -E 's/\+cpu$$//; /^(cuda-|nvidia-|triton)/d' > constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(PIP) --editable '.[dev]'
	touch $@
