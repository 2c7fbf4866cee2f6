# Every target makes its own environment. `make test ARGS="tests/core -x"` passes arguments on, as do all but lint.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
# Many tests wait for a process or a lease, so three keep two cores busy.
JOBS ?= 3

SYSTEM_PYTHON = $(or $(PYTHON),$(error lastseen needs Python 3.11 or newer; install it, or pass PYTHON=/path/to/python))
BIN := .venv/bin
# The release that TorchRec's CPU build loads on. Users of lastseen may have any that pyproject.toml allows.
TORCH := torch==2.13.0
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/bin"
BENCH_TOOLS := redis-server g++ abseil
# The demo reads no log, so it would leave the floors of DuckDB and pyarrow untried.
FLOOR_TESTS := tests/floors.py tests/service/test_logs*.py tests/service/test_advise.py

.PHONY: demo test lint floors bench
.NOTPARALLEL:

demo: .venv/.installed
	$(BIN)/lastseen demo $(ARGS)

test: .venv/.installed-dev
	$(WITH_TOOLS) sh scripts/tools.sh torchrec triton chromium docker-compose helm promtool $(BENCH_TOOLS)
	$(WITH_TOOLS) $(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Numba's cache beside the sources holds one release's kernels at a time, so these are kept apart.
floors: .floors/.installed
	NUMBA_CACHE_DIR="$(CURDIR)/.floors/kernels" .floors/bin/python -m pytest $(FLOOR_TESTS) $(ARGS)

bench: .venv/.installed-dev
	$(WITH_TOOLS) sh scripts/tools.sh $(BENCH_TOOLS)
	$(WITH_TOOLS) $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(SYSTEM_PYTHON) -m venv .venv

# torch goes first and alone, or pip would download the newest release only to discard it.
.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet $(TORCH) --requirement requirements-dev.txt
	@touch $@

.floors/.installed: pyproject.toml scripts/floors.py
	rm -rf .floors
	$(SYSTEM_PYTHON) scripts/floors.py .floors
	@touch $@
