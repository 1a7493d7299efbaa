# orjson has no wheel for 3.15, so installing there takes a Rust compiler.
NEWEST_PYTHON ?= 3.14
NEWEST := .cache/python-$(NEWEST_PYTHON)

.PHONY: test-clients test-newest-python

# The whole differential suite. `make test` takes only some of its clients over the lossy link and through Squid.
test-clients: setup-test
	$(SUDO) env ALL_CLIENTS=1 $(BIN)/pytest -o cache_dir=.cache/pytest-root -n 2 tests/system/clients $(ARGS)

# Runs the unit tests and the demo on conda-forge's build of a later Python.
test-newest-python: $(NEWEST)/bin/python
	$(MAKE) test-unit demo PYTHON=$(abspath $<) VENV=$(NEWEST)/venv

$(NEWEST)/bin/python: | $(BIN)/.dev
	$(BIN)/python scripts/fetch_conda.py $(NEWEST) python=$(NEWEST_PYTHON) pip
