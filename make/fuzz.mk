# make fuzz FUZZ=dns FUZZ_SECONDS=60
FUZZ ?= $(patsubst tests/support/fuzz/fuzz_%.py,%,$(wildcard tests/support/fuzz/fuzz_*.py))
FUZZ_SECONDS ?= 600

.PHONY: fuzz
fuzz: setup $(BIN)/.dev
	$(PIP) --no-build-isolation --editable '.[fuzz]'
	set -e; for target in $(FUZZ); do $(BIN)/python -m tests.support.fuzz.harness $$target $(FUZZ_SECONDS); done
