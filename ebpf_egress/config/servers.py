"""Reads the address of an upstream DNS server, as the settings and resolv.conf write it."""

import ipaddress
import re
import socket

DNS_PORT = 53


def parse_server(text: str) -> tuple[str, int]:
    """Split ADDRESS, ADDRESS:PORT or [ADDRESS]:PORT into a numeric address and a port, or raise ValueError.

    An IPv6 address keeps its zone, as in fe80::1%eth0.
    """
    match = re.fullmatch(r"\[(.+)\](?::([0-9]{1,5}))?|([^:]+):([0-9]{1,5})", text)
    host = match[1] or match[3] if match else text
    port = int(match[2] or match[4] or DNS_PORT) if match else DNS_PORT
    if not (0 < port < 65536 and _is_address(host)):
        raise ValueError("write an address, such as 203.0.113.53, 203.0.113.53:5353 or [2001:db8::53]")
    return host, port


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
        socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)  # This refuses an unknown zone.
    except (ValueError, OSError):
        return False
    return True
