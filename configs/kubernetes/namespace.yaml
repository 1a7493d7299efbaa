apiVersion: v1
kind: Namespace
metadata:
  name: ebpf-egress
  labels:
    pod-security.kubernetes.io/enforce: privileged
