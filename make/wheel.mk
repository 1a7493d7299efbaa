.PHONY: wheel test-compiled
COMPILED := $(abspath .cache/compiled)

# Builds the platform wheel in dist/, whose hot modules mypyc has compiled, and unpacks it for tests and benchmarks.
wheel: $(COMPILED)/.unpacked

$(COMPILED)/.unpacked: hatch_build.py $(shell find ebpf_egress -name '*.py') $(OBJECT) | $(BIN)/.dev
	scripts/setup-packages.sh scripts/packages/test-wheel.txt
	$(SUDO) rm -rf $(COMPILED) dist/*-cp*.whl
	EBPF_EGRESS_MYPYC=1 $(BIN)/python -m build --wheel --no-isolation
	$(BIN)/python -m zipfile -e dist/*-cp*.whl $(COMPILED)
	touch $@

test-compiled: setup-test wheel
	$(SUDO) env PYTHONPATH=$(COMPILED) $(BIN)/pytest -o cache_dir=.cache/pytest-root -o 'pythonpath=$(COMPILED) .' \
		-n 3 $(or $(ARGS),tests/unit tests/system/broker tests/system/resolver tests/system/proxy tests/system/operator)

# `make bench PACKAGE=.` measures the source instead.
PACKAGE ?= $(COMPILED)
bench: $(if $(filter $(COMPILED),$(PACKAGE)),wheel)
