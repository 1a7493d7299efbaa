.PHONY: test-kubernetes

# Runs the image and the manifests on a real kubelet in a QEMU guest.
test-kubernetes: setup-test
	scripts/setup-packages.sh scripts/packages/vm-kubernetes.txt
	$(ROOT_PYTEST) -m vm -v -s tests/system/kubernetes/test_guest.py $(ARGS)
