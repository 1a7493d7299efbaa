"""The world's DNS server gives the answers that a test sets, and records each query."""

import socket
from collections.abc import Callable
from typing import NamedTuple

from dnslib import AAAA, CNAME, QTYPE, RCODE, RR, A, DNSError, DNSRecord

from ebpf_egress.lab.host import Host
from ebpf_egress.lab.origins import AcceptedConnection, TcpOrigin, UdpOrigin

LONGEST_CHAIN = 16


class RecordedQuery(NamedTuple):
    name: str  # lower case, no trailing dot
    type: str  # "A", "AAAA", ...
    transport: str  # "udp" or "tcp"


class DnsServer:
    """It answers as a recursive server would, over UDP (truncating what does not fit) and TCP.

    Set `override` to a function from a query's bytes to the reply's (or None, for no reply) to misbehave.
    """

    def __init__(self, host: Host, address: str, port: int = 53) -> None:
        self.address = address
        self.queries: list[RecordedQuery] = []
        self.override: Callable[[bytes], bytes | None] | None = None
        self._records: dict[str, tuple[Callable[[], list[str]], int]] = {}
        self._aliases: dict[str, tuple[str, int]] = {}
        self._others: list[RR] = []
        self._udp = UdpOrigin(host.listen(address, port, socket.SOCK_DGRAM), lambda q: self._reply(q, "udp"))
        self._tcp = TcpOrigin(host.listen(address, port), self._serve_connection)
        host.site.cleanup.callback(self.close)

    def set(self, name: str, *addresses: str, ttl: int = 60) -> None:
        """Give a name these A and AAAA records. `*.a.test` stands for every name under `a.test`."""
        self.generate(name, lambda: list(addresses), ttl=ttl)

    def generate(self, name: str, addresses: Callable[[], list[str]], ttl: int = 60) -> None:
        """Do as `set` does, but call `addresses` anew for every query."""
        self._records[name] = (addresses, ttl)

    def add_records(self, zone: str) -> None:
        """Add records of other types, written as in a zone file."""
        self._others += RR.fromZone(zone)

    def alias(self, name: str, target: str, ttl: int = 60) -> None:
        self._aliases[name] = (target, ttl)

    def remove(self, name: str) -> None:
        self._records.pop(name, None)
        self._aliases.pop(name, None)

    def addresses(self, name: str) -> list[str]:
        return self._records[name][0]() if name in self._records else []

    @property
    def names(self) -> frozenset[str]:
        """Return every name that was queried."""
        return frozenset(query.name for query in list(self.queries))

    def close(self) -> None:
        self._udp.close()
        self._tcp.close()

    def _serve_connection(self, sock: socket.socket, _: AcceptedConnection) -> None:
        with sock.makefile("rb") as stream:
            while query := stream.read(int.from_bytes(stream.read(2))):
                if reply := self._reply(query, "tcp"):
                    sock.sendall(len(reply).to_bytes(2) + reply)

    def _reply(self, wire: bytes, transport: str) -> bytes | None:
        try:
            query = DNSRecord.parse(wire)
        except DNSError:
            return None
        name, kind = str(query.q.qname).lower().removesuffix("."), QTYPE.get(query.q.qtype)
        self.queries.append(RecordedQuery(name, kind, transport))
        if self.override:
            return self.override(wire)
        reply = query.reply()
        self._fill(reply, name, kind)
        room = max([512, *(record.rclass for record in query.ar if record.rtype == QTYPE.OPT)])
        if transport == "udp" and len(reply.pack()) > room:
            reply = query.reply()
            reply.header.tc = 1
        return bytes(reply.pack())

    def _fill(self, reply: DNSRecord, name: str, kind: str) -> None:
        for _ in range(LONGEST_CHAIN):
            if name not in self._aliases:
                break
            target, ttl = self._aliases[name]
            reply.add_answer(RR(name, QTYPE.CNAME, rdata=CNAME(target), ttl=ttl))
            name = target
        if others := [rr for rr in self._others if (rr.rname, rr.rtype) == (name, reply.q.qtype)]:
            reply.add_answer(*others)
            return
        labels = name.split(".")
        patterns = [name, *(".".join(["*", *labels[n:]]) for n in range(1, len(labels)))]
        found = next((self._records[pattern] for pattern in patterns if pattern in self._records), None)
        if not found:
            reply.header.rcode = RCODE.NXDOMAIN
            return
        addresses, ttl = found
        for address in addresses():
            if kind == ("AAAA" if ":" in address else "A"):
                data = AAAA(address) if ":" in address else A(address)
                reply.add_answer(RR(name, reply.q.qtype, rdata=data, ttl=ttl))
