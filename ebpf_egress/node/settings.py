"""Keeps a command of the first release working after the package is upgraded underneath it.

A `run` or `wait` that was started before the upgrade imports `load` from here when it next calls the daemon.
Nothing in this release imports this module.
"""

from ebpf_egress.config.settings import load

__all__ = ["load"]
