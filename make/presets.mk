# The presets whose clients are too large to install in CI: cargo, go, Maven, huggingface_hub and Codex.
TOOLCHAINS := .cache/preset-clients
.PHONY: test-presets
test-presets: setup-test $(TOOLCHAINS)/installed
	$(ROOT_PYTEST) -m 'not vm' tests/system/presets $(ARGS)

$(TOOLCHAINS)/installed: | $(BIN)/.dev
	$(BIN)/python scripts/fetch_conda.py $(TOOLCHAINS)/conda go-nocgo huggingface_hub maven rust
	npm install --prefix $(TOOLCHAINS) --silent --no-audit --no-fund --ignore-scripts @openai/codex
	touch $@
