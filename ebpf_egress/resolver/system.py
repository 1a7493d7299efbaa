"""Reads the node's resolv.conf and hosts file as libc does, and notices when they change."""

import os
import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ebpf_egress.config.servers import parse_server
from ebpf_egress.policy.names import parse_address
from ebpf_egress.resolver.replies import is_host_name

RESOLV_CONF, HOSTS = "/etc/resolv.conf", "/etc/hosts"
FILE_BYTES = 8 << 20
MAX_HOSTS = 4096

T = TypeVar("T")
HostsTable = dict[str, list[str]]  # This gives each name's addresses.


class ResolvConf(NamedTuple):
    servers: list[str]
    search_domains: list[str]


def parse_resolv_conf(text: str) -> ResolvConf:
    """Lines that make no sense are skipped, the last list of domains counts, and the default is this host."""
    listed = re.findall(r"^[ \t]*nameserver[ \t]+([^\s#;]+)", text, re.MULTILINE)
    searches = re.findall(r"^[ \t]*(?:search|domain)[ \t]+([^#;\n]*)", text, re.MULTILINE)
    domains = (word.lower().removesuffix(".") for line in searches[-1:] for word in line.split())
    return ResolvConf(list(filter(_is_server, listed)) or ["127.0.0.1"], list(filter(is_host_name, domains)))


def parse_hosts(text: str) -> HostsTable:
    """Read the first MAX_HOSTS names. A block list's entries, which have the address 0.0.0.0, are skipped."""
    table: HostsTable = {}
    for line in text.lower().splitlines():
        first, *names = line.partition("#")[0].split() or ["::"]
        if first in ("0.0.0.0", "::"):
            continue
        try:
            address = str(parse_address(first))
        except ValueError:
            continue
        for name in filter(is_host_name, (name.removesuffix(".") for name in names)):
            if name not in table and len(table) >= MAX_HOSTS:
                return table
            if address not in table.setdefault(name, []):
                table[name].append(address)
    return table


class WatchedFile(Generic[T]):
    """`value` is what the file held at the last `refresh`. A missing file is an empty one."""

    def __init__(self, path: str, parse: Callable[[str], T]) -> None:
        self._path, self._parse = path, parse
        self._version: tuple[int, ...] | None = None
        self.value = parse("")
        self.refresh()

    def refresh(self) -> bool:
        """Say whether the value has changed. It stays as it was while the file cannot be read."""
        try:
            found = os.stat(self._path)
            version: tuple[int, ...] = found.st_dev, found.st_ino, found.st_ctime_ns, found.st_size
            if version == self._version:
                return False
            with open(self._path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(FILE_BYTES)
        except FileNotFoundError:
            version, text = (), ""
        except OSError:
            return False
        before, self._version, self.value = self.value, version, self._parse(text)
        return self.value != before


def _is_server(text: str) -> bool:
    try:
        parse_server(text)
    except ValueError:
        return False
    return True
