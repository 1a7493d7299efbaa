"""This package connects the daemon to container engines, OCI runtimes, CNI and Kubernetes."""
