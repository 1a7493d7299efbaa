apiVersion: v2
name: ebpf-egress
description: Kernel-enforced egress contracts and budgets for AI-agent pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
