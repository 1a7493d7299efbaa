"""This repeats the structs of `bpf/tc/maps.h`, field for field, and sizes its tables for `kernel/`."""

import ctypes
import os
import socket
from ctypes import c_int64, c_uint8, c_uint16, c_uint32, c_uint64

from ebpf_egress.kernel.structs import CAddress, CFlow

# This stands in the place of a protocol, in the key of a link's table for DNS over UDP.
DNS_TABLE = 256
# Each of a link's tables holds this many entries, and a steered connection takes two.
TABLE_ENTRIES = {socket.IPPROTO_TCP: 4096, socket.IPPROTO_UDP: 2048, DNS_TABLE: 4096}
# Each CPU sets aside up to this many of an LRU map's free entries, and the map evicts rather than use them.
LRU_ENTRIES_PER_CPU = 128
MOST_GUEST_ADDRESSES = 8


def table_size(protocol: int) -> int:
    """Give the size at which a table evicts nothing until it holds its `TABLE_ENTRIES`."""
    return TABLE_ENTRIES[protocol] + LRU_ENTRIES_PER_CPU * (os.cpu_count() or 1)


class CMac(ctypes.Structure):
    _fields_ = (("part", c_uint16 * 3),)


class CLink(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("routed_by", c_uint32), ("router", CMac), ("bridged", c_uint16))


class CLinkState(ctypes.Structure):
    _fields_ = (
        ("credit", c_int64),
        ("control_bucket", c_uint64),
        ("guest", CMac),
        ("gateway", CMac),
        ("known", c_uint16),
        ("next_port", c_uint16),
    )


class CGuestAddresses(ctypes.Structure):
    _fields_ = (("listed", CAddress * MOST_GUEST_ADDRESSES),)


class CConnectionKey(ctypes.Structure):
    _fields_ = (("guest", CAddress), ("peer", CAddress), ("guest_port", c_uint16), ("peer_port", c_uint16))


class CConnection(ctypes.Structure):
    _fields_ = (
        ("flow", CFlow),
        ("key", CConnectionKey),
        ("first_seq", c_uint32),
        ("peer_seq", c_uint32),
        ("steered_port", c_uint16),
        ("guest_closed", c_uint8),
        ("peer_closed", c_uint8),
    )


class CTableKey(ctypes.Structure):
    _fields_ = (("link", c_uint32), ("protocol", c_uint32))
