# make chaos ARGS='--seed 2 --kills 50 --upgrades 5 --others 2'
.PHONY: chaos
chaos: setup-test
	$(SUDO) $(BIN)/python -m tests.system.resilience.chaos $(ARGS)
