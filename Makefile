PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint soak bench lock compiled

demo: .venv/base
	@$(BIN)/python examples/flights/flights.py
	@$(BIN)/python examples/flights/trouble.py

test: compiled
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: compiled
	THRESHER_SOAK=1 $(BIN)/pytest -n auto --dist worksteal --timeout=0 -m "soak or soak_only"

bench: compiled .venv-peers/ready
	$(BIN)/python -m benchmarks $(ARGS)

# Tests and benchmarks start many processes. With PYTHONDONTWRITEBYTECODE, as in most containers,
# each would compile the source anew.
compiled: .venv/dev
	@$(BIN)/python -m compileall -q src

# Needs uv. Run it after changing the dependencies in pyproject.toml.
lock:
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -o requirements/base.txt
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --extra all --group dev -c requirements/base.txt -o requirements/dev.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base .venv/dev: .venv/%: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -r $<
	$(BIN)/pip install -q --no-deps -e .
	touch $@

# To move the pins: uv pip compile --universal --python-version 3.11 --no-header --no-annotate \
#     --upgrade benchmarks/peers.in -o benchmarks/peers.txt
.venv-peers/ready: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -r $<
	touch $@
