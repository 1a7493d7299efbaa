"""Kernel-enforced egress contracts and budgets for AI-agent sandboxes.

The public Python is `ebpf_egress.client`, for orchestrators, and `ebpf_egress.sandbox`, for tools
inside a sandbox. Every other module is private.
"""

import os
import sys

__version__ = "0.1.0"

if sys.platform == "linux" and not (hasattr(os, "memfd_create") and hasattr(os, "pidfd_open")):
    from ebpf_egress.portable import supply_missing_calls

    supply_missing_calls()
