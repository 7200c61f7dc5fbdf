PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench builds

run: .venv/.installed
	@if $(BIN)/python -m discover --json $(ARGS) 2>/dev/null | grep -q server_not_found; then \
		$(BIN)/python scripts/fetch_builds.py vulkan && \
		$(BIN)/python -m discover --llama-server .builds/vulkan/bin/llama-server $(ARGS); \
	else \
		$(BIN)/python -m discover $(ARGS); \
	fi

test: lint builds
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: builds
	$(BIN)/python scripts/bench.py $(ARGS)

# The tests' builds are for x86-64 Linux. Elsewhere the tests that need them skip.
builds: .venv/.installed
	@if [ "$$(uname -sm)" = "Linux x86_64" ]; then $(BIN)/python scripts/fetch_builds.py; fi

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
