"""Mirrors of the structs and enums in `bpf/`, field for field. A test holds them against the object's BTF."""

import ctypes
import socket
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag

NEVER = NO_LIMIT = 2**64 - 1
NO_COUNT_LIMIT = 2**32 - 1
_MAPPED = bytes(10) + b"\xff\xff"


class Path(IntEnum):
    NONE = 0
    DIRECT = 1
    TUNNEL = 2
    STEERED = 3
    OWN = 4
    INBOUND = 5
    STOPPED = 6


class SandboxFlag(IntFlag):
    OBSERVE = 1
    NETWORKS = 2
    FREEZES = 4
    ADOPTED = 8
    LINK_DEBITS = 16
    SPLICES = 32


class TallyKind(IntEnum):
    NONE = 0
    DESTINATION = 1
    LOOKUP = 2
    INBOUND = 3
    DENIAL = 4


class RunState(IntEnum):
    ACTIVE = 0
    COMPLETED = 1
    EXHAUSTED = 2
    EXPIRED = 3
    REVOKED = 4


class NetworkList(IntEnum):
    DENY = 256
    GUARD = 257
    INBOUND = 258


class EventKind(IntEnum):
    CONTACT = 0
    DENIAL = 1
    RESET = 2
    ENDED = 3


class Layer(IntEnum):
    CONNECT = 0
    TLS = 1
    PACKET = 2


class Operation(IntEnum):
    DEBIT = 0
    END = 1
    SET_EXPIRY = 2


def pack_address(text: str) -> bytes:
    if ":" in text:
        return socket.inet_pton(socket.AF_INET6, text)
    return _MAPPED + socket.inet_pton(socket.AF_INET, text)


class Address(ctypes.Structure):
    _fields_ = (("word", c_uint32 * 4),)

    @classmethod
    def of(cls, text: str) -> "Address":
        return cls.from_buffer_copy(pack_address(text))

    def __str__(self) -> str:
        raw = bytes(self)
        if raw.startswith(_MAPPED):
            return socket.inet_ntop(socket.AF_INET, raw[12:])
        return socket.inet_ntop(socket.AF_INET6, raw)


class Sandbox(ctypes.Structure):
    _fields_ = (
        ("cgroup_id", c_uint64),
        ("number", c_uint32),
        ("run", c_uint32),
        ("flags", c_uint32),
        ("datagram_port", c_uint16 * 2),
        ("stream_port", c_uint16 * 2),
        ("narrowings", c_uint32),
    )


class TallyKey(ctypes.Structure):
    _fields_ = (
        ("run", c_uint32),
        ("name", c_uint32),
        ("address", Address),
        ("port", c_uint16),
        ("kind", c_uint16),
        ("protocol", c_uint16),
        ("reason", c_uint8),
        ("layer", c_uint8),
    )


class Tally(ctypes.Structure):
    _fields_ = (("amount", c_uint64), ("contacted", c_uint32), ("unused", c_uint32), ("older", TallyKey))


class Ledger(ctypes.Structure):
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
        ("refused", TallyKey),
        ("refused_bytes", c_uint64),
        ("refused_first", c_uint32),
        ("refused_rule", c_uint32),
        ("newest", TallyKey),
        ("contact_tallies", c_uint32),
        ("denial_tallies", c_uint32),
        ("denials", c_uint64),
        ("events_lost", c_uint64),
        ("resets_paced_to", c_uint64),
        ("tickets_issued", c_uint64),
    )


class RuleKey(ctypes.Structure):
    _fields_ = (("run", c_uint32), ("rule", c_uint32))


class Rule(ctypes.Structure):
    _fields_ = (("expires", c_uint64), ("bytes_used", c_uint64), ("bytes_limit", c_uint64))


class GrantKey(ctypes.Structure):
    _fields_ = (
        ("sandbox", c_uint32),
        ("name", c_uint32),
        ("address", Address),
        ("port", c_uint16),
        ("protocol", c_uint16),
    )


class Grant(ctypes.Structure):
    _fields_ = (("name", c_uint32), ("rule", c_uint32), ("heir", c_uint32), ("path", c_uint32))


class NetworkKey(ctypes.Structure):
    _fields_ = (
        ("prefix_bits", c_uint32),
        ("sandbox", c_uint32),
        ("port", c_uint16),
        ("list", c_uint16),
        ("address", Address),
    )


class NameKey(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("text", ctypes.c_char * 256))


class Process(ctypes.Structure):
    _fields_ = (("pid", c_uint32), ("comm", ctypes.c_char * 16))


class Flow(ctypes.Structure):
    _fields_ = (
        ("sandbox", c_uint32),
        ("run", c_uint32),
        ("address", Address),
        ("port", c_uint16),
        ("protocol", c_uint16),
        ("name", c_uint32),
        ("rule", c_uint32),
        ("next_seq", c_uint32),
        ("path", c_uint8),
        ("reason", c_uint8),
        ("synced", c_uint8),
        ("greeted", c_uint8),
        ("roaming", c_uint8),
        ("unused", c_uint8 * 3),
        ("process", Process),
    )


class TicketKey(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("nonce", c_uint32), ("source_port", c_uint16), ("protocol", c_uint16))


class Ticket(ctypes.Structure):
    _fields_ = (("address", Address), ("port", c_uint32), ("process", Process))


class SocketId(ctypes.Structure):
    _fields_ = (
        ("cookie", c_uint64),
        ("local", Address),
        ("remote", Address),
        ("local_port", c_uint16),
        ("remote_port", c_uint16),
        ("family", c_uint16),
        ("unused", c_uint16),
        ("device", c_uint32),
        ("unused2", c_uint32),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("at", c_uint64),
        ("kind", c_uint16),
        ("reason", c_uint8),
        ("layer", c_uint8),
        ("flow", Flow),
        ("bytes", c_uint64),
        ("bytes_used", c_uint64),
        ("destinations_used", c_uint32),
        ("unused", c_uint32),
        ("socket", SocketId),
        ("server_name", ctypes.c_char * 256),
    )


class Debit(ctypes.Structure):
    _fields_ = (
        ("to", TallyKey),
        ("bytes", c_uint64),
        ("resent", c_uint32),
        ("rule", c_uint32),
        ("first", c_uint32),
        ("destinations_used", c_uint32),
        ("bytes_used", c_uint64),
    )


class Request(ctypes.Structure):
    _fields_ = (("operation", c_uint32), ("state", c_uint32), ("expires", c_uint64), ("debit", Debit))
