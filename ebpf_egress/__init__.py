"""Kernel-enforced egress contracts and budgets for AI-agent sandboxes.

The public Python is `ebpf_egress.client`, for orchestrators, and `ebpf_egress.sandbox`, for tools
inside a sandbox. Every other module is private.
"""

__version__ = "0.1.0"
