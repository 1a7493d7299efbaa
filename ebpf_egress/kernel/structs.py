"""This repeats the structs and enums of `bpf/`. A test compares each field with the object's BTF.

`CTallyKey` is `struct tally_key`, and so on. Only `kernel/` uses these: it gives other packages plain values.
"""

import ctypes
import socket
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag

from ebpf_egress.model.events import Process

NEVER = NO_LIMIT = 2**64 - 1
NO_COUNT_LIMIT = 2**32 - 1
FIRST_CLASS = 0x40000000
MOST_ANCESTORS = 9
MAPPED_PREFIX = bytes(10) + b"\xff\xff"  # An IPv4 address is stored as ::ffff:a.b.c.d.


class CSandboxFlag(IntFlag):
    OBSERVE = 1
    NETWORKS = 2
    FREEZES = 4
    ADOPTED = 8
    LINK_DEBITS = 16
    SPLICES = 32
    CARRIES_ON = 64


class CTallyKind(IntEnum):
    NONE = 0
    DESTINATION = 1
    LOOKUP = 2
    INBOUND = 3
    DENIAL = 4
    CLASS = 5


class CRunState(IntEnum):
    ACTIVE = 0
    COMPLETED = 1
    EXHAUSTED = 2
    EXPIRED = 3
    REVOKED = 4


class CEventKind(IntEnum):
    CONTACT = 0
    DENIAL = 1
    RESET = 2
    ENDED = 3


class CLayer(IntEnum):
    CONNECT = 0
    TLS = 1
    PACKET = 2


class COperation(IntEnum):
    DEBIT = 0
    END = 1
    SET_EXPIRY = 2
    READ_LEFT = 3


def pack_address(text: str) -> bytes:
    if ":" in text:
        return socket.inet_pton(socket.AF_INET6, text)
    return MAPPED_PREFIX + socket.inet_pton(socket.AF_INET, text)


class CAddress(ctypes.Structure):
    _fields_ = (("word", c_uint32 * 4),)

    @classmethod
    def of(cls, text: str) -> "CAddress":
        return cls.from_buffer_copy(pack_address(text))

    def __str__(self) -> str:
        raw = bytes(self)
        if raw.startswith(MAPPED_PREFIX):
            return socket.inet_ntop(socket.AF_INET, raw[12:])
        return socket.inet_ntop(socket.AF_INET6, raw)

    def text_or_none(self) -> str | None:
        """Return the address as text, or None if the kernel left it unset."""
        return str(self) if any(self.word) else None


class CSandbox(ctypes.Structure):
    _fields_ = (
        ("cgroup_id", c_uint64),
        ("number", c_uint32),
        ("run", c_uint32),
        ("flags", c_uint32),
        ("datagram_port", c_uint16 * 2),
        ("stream_port", c_uint16 * 2),
        ("narrowings", c_uint32),
    )


class CTallyKey(ctypes.Structure):
    _fields_ = (
        ("run", c_uint32),
        ("name", c_uint32),
        ("address", CAddress),
        ("port", c_uint16),
        ("kind", c_uint16),
        ("protocol", c_uint16),
        ("reason", c_uint8),
        ("layer", c_uint8),
    )


class CTally(ctypes.Structure):
    _fields_ = (("amount", c_uint64), ("contacted", c_uint32), ("unused", c_uint32), ("older", CTallyKey))


class CLedger(ctypes.Structure):
    _fields_ = (
        ("lock", c_uint32),
        ("state", c_uint16),
        ("reason", c_uint16),
        ("deadline", c_uint64),
        ("ended_at", c_uint64),
        ("bytes_used", c_uint64),
        ("bytes_limit", c_uint64),
        ("bytes_resent", c_uint64),
        ("destinations_used", c_uint32),
        ("destinations_limit", c_uint32),
        ("names_used", c_uint32),
        ("names_limit", c_uint32),
        ("refused", CTallyKey),
        ("refused_bytes", c_uint64),
        ("refused_first", c_uint32),
        ("refused_rule", c_uint32),
        ("newest", CTallyKey),
        ("contact_tallies", c_uint32),
        ("denial_tallies", c_uint32),
        ("denials", c_uint64),
        ("events_lost", c_uint64),
        ("reset_bucket", c_uint64),
        ("orig_dsts_recorded", c_uint64),
    )


class CRuleKey(ctypes.Structure):
    _fields_ = (("run", c_uint32), ("rule", c_uint32))


class CRule(ctypes.Structure):
    _fields_ = (("expires", c_uint64), ("bytes_used", c_uint64), ("bytes_limit", c_uint64))


class CShare(ctypes.Structure):
    _fields_ = (
        ("bytes_used", c_uint64),
        ("bytes_limit", c_uint64),
        ("destinations_used", c_uint32),
        ("destinations_limit", c_uint32),
        ("requests_used", c_uint32),
        ("requests_limit", c_uint32),
        ("class", c_uint32),
        ("parent", c_uint32),
        ("separate", c_uint32),
        ("unused", c_uint32),
    )


class CLineage(ctypes.Structure):
    _fields_ = (("ancestors", c_uint32 * MOST_ANCESTORS), ("ended_by", c_uint32))


class CGrantKey(ctypes.Structure):
    _fields_ = (
        ("sandbox", c_uint32),
        ("name", c_uint32),
        ("address", CAddress),
        ("port", c_uint16),
        ("protocol", c_uint16),
    )


class CGrant(ctypes.Structure):
    _fields_ = (("name", c_uint32), ("rule", c_uint32), ("fallback_rule", c_uint32), ("path", c_uint32))


class CNetworkKey(ctypes.Structure):
    _fields_ = (
        ("prefix_bits", c_uint32),
        ("sandbox", c_uint32),
        ("port", c_uint16),
        ("list", c_uint16),
        ("address", CAddress),
    )


class CNameKey(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("text", ctypes.c_char * 256))


class CProcess(ctypes.Structure):
    _fields_ = (("pid", c_uint32), ("comm", ctypes.c_char * 16))

    def value_or_none(self) -> Process | None:
        """Return the process, or None if the hook could not know it."""
        return Process(self.pid, self.comm.decode(errors="backslashreplace")) if self.pid else None


class CFlow(ctypes.Structure):
    _fields_ = (
        ("sandbox", c_uint32),
        ("run", c_uint32),
        ("address", CAddress),
        ("port", c_uint16),
        ("protocol", c_uint16),
        ("name", c_uint32),
        ("rule", c_uint32),
        ("next_seq", c_uint32),
        ("path", c_uint8),
        ("reason", c_uint8),
        ("synced", c_uint8),
        ("verified", c_uint8),
        ("many_peers", c_uint8),
        ("unused", c_uint8 * 3),
        ("process", CProcess),
    )


class COrigDstKey(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("nonce", c_uint32), ("source_port", c_uint16), ("protocol", c_uint16))


class COrigDst(ctypes.Structure):
    _fields_ = (("address", CAddress), ("port", c_uint32), ("process", CProcess))


class CSocketId(ctypes.Structure):
    _fields_ = (
        ("cookie", c_uint64),
        ("local", CAddress),
        ("remote", CAddress),
        ("local_port", c_uint16),
        ("remote_port", c_uint16),
        ("family", c_uint16),
        ("unused", c_uint16),
        ("device", c_uint32),
        ("unused2", c_uint32),
    )


class CEvent(ctypes.Structure):
    _fields_ = (
        ("at", c_uint64),
        ("kind", c_uint16),
        ("reason", c_uint8),
        ("layer", c_uint8),
        ("flow", CFlow),
        ("bytes", c_uint64),
        ("bytes_used", c_uint64),
        ("destinations_used", c_uint32),
        ("unused", c_uint32),
        ("socket", CSocketId),
        ("server_name", ctypes.c_char * 256),
    )


class CDebit(ctypes.Structure):
    _fields_ = (
        ("to", CTallyKey),
        ("bytes", c_uint64),
        ("resent", c_uint32),
        ("rule", c_uint32),
        ("first", c_uint32),
        ("requests", c_uint32),
    )


class CControlRequest(ctypes.Structure):
    _fields_ = (
        ("operation", c_uint32),
        ("state", c_uint32),
        ("expires", c_uint64),
        ("debit", CDebit),
        ("bytes_left", c_uint64),
        ("destinations_left", c_uint64),
        ("deadline", c_uint64),
    )
