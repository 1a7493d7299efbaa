"""Asks the kernel how many entries a pinned map can hold."""

import os

from ebpf_egress.kernel import libbpf


def map_capacity(folder: str, name: str) -> int:
    fd = libbpf.open_pin(f"{folder}/{name}")
    try:
        return int(libbpf.map_info(fd).max_entries)
    finally:
        os.close(fd)
