# Each target does its own set-up on Debian 12, and asks for sudo where it needs root.
VENV ?= .venv
PYTHON ?= python3
# More arguments for pytest or the benchmarks: make test ARGS=tests/unit/policy, make bench ARGS=bulk
ARGS ?=

BIN := $(abspath $(VENV))/bin
# A user's PATH lacks the administrator's tools, and sudo's own lacks the user's.
export PATH := $(PATH):/usr/sbin:/sbin
# Root keeps the user's proxy and mirror settings, but must not leave its files in the user's caches.
SUDO := $(if $(filter 0,$(shell id -u)),,scripts/as-root.sh env PATH="$(PATH)" XDG_CACHE_HOME=/root/.cache)
ROOT_PYTEST := $(SUDO) $(BIN)/pytest -o cache_dir=.cache/pytest-root
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
OBJECT := ebpf_egress/kernel/egress.bpf.o
export VENV PYTHON

.PHONY: help demo test test-unit lint bench bench-docs setup setup-test
.NOTPARALLEL:

help:
	@echo "make demo        watch an agent be enforced in a closed lab"
	@echo "make test        run the linters, the unit tests, then the system tests on the real kernel"
	@echo "make test-unit   run only the unit tests, which need no root"
	@echo "make lint        run ruff, mypy and import-linter"
	@echo "make wheel       build a wheel for this platform, with its hot modules compiled"
	@echo "make bench       measure the cost of enforcement beside its peers"

demo: setup
	$(SUDO) $(BIN)/ebpf-egress demo

# Given ARGS, it runs just the tests that they select, all as root. They often wait, so three workers fill two cores.
test: lint setup-test $(if $(ARGS),,test-unit)
	$(ROOT_PYTEST) -n 3 $(or $(ARGS),--ignore=tests/unit)

test-unit: $(BIN)/.dev $(OBJECT)
	$(BIN)/pytest -n 2 tests/unit $(ARGS)

lint: $(BIN)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy benchmarks scripts
	$(BIN)/lint-imports

bench: setup $(BIN)/.dev
	scripts/setup-packages.sh scripts/packages/bench-*.txt
	$(SUDO) env PYTHONPATH=$(abspath $(PACKAGE)):$(CURDIR) $(BIN)/python -P -m benchmarks $(ARGS)

# Rewrite the tables and the plot in docs/performance.md from the last `make bench`.
bench-docs: $(BIN)/.dev
	$(BIN)/python -m benchmarks.harness.publish $(ARGS)

setup: $(OBJECT)
	@scripts/setup-packages.sh scripts/packages/base.txt

# The steps run as the user, with the virtual environment first on the PATH.
setup-test: setup $(BIN)/.dev
	scripts/setup-packages.sh scripts/packages/test-*.txt
	@for step in $(wildcard scripts/setup.d/*.sh); do \
		PATH="$(BIN):$$PATH" bash $$step || { echo "Set-up failed in $$step, so no test was run." >&2; exit 1; }; \
	done

$(BIN)/.installed: pyproject.toml
	scripts/setup-packages.sh scripts/packages/base.txt
	scripts/setup-venv.sh
	$(PIP) --no-build-isolation --editable .
	touch $@

$(BIN)/.dev: $(BIN)/.installed
	$(PIP) --no-build-isolation --editable '.[dev]'
	touch $@

$(OBJECT): $(shell find bpf -name '*.[ch]') bpf/compile.py | $(BIN)/.installed
	$(BIN)/python bpf/compile.py

-include make/*.mk
