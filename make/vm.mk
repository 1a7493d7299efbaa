# The tests that boot QEMU guests for minutes, and so stay outside CI. They need Debian 12 on amd64.
.PHONY: test-vm
test-vm: setup-test
	scripts/setup-packages.sh scripts/packages/vm.txt
	$(ROOT_PYTEST) -m 'vm or not vm' tests/system/vm $(ARGS)
