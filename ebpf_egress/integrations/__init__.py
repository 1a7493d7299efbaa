"""Container engines, OCI, CNI and Kubernetes."""
