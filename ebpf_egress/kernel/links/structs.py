"""Mirrors of the structs in `bpf/link_maps.h`."""

import ctypes
from ctypes import c_int64, c_uint8, c_uint16, c_uint32, c_uint64

from ebpf_egress.kernel.structs import Address, Flow


class Mac(ctypes.Structure):
    _fields_ = (("part", c_uint16 * 3),)


class Link(ctypes.Structure):
    _fields_ = (("sandbox", c_uint32), ("routed_by", c_uint32), ("router", Mac), ("bridged", c_uint16))


class LinkState(ctypes.Structure):
    _fields_ = (
        ("credit", c_int64),
        ("chatter_paced_to", c_uint64),
        ("guest", Mac),
        ("gateway", Mac),
        ("known", c_uint16),
        ("next_port", c_uint16),
    )


class ConnectionKey(ctypes.Structure):
    _fields_ = (("guest", Address), ("peer", Address), ("guest_port", c_uint16), ("peer_port", c_uint16))


class Connection(ctypes.Structure):
    _fields_ = (
        ("flow", Flow),
        ("key", ConnectionKey),
        ("first_seq", c_uint32),
        ("peer_seq", c_uint32),
        ("steered_port", c_uint16),
        ("guest_closed", c_uint8),
        ("peer_closed", c_uint8),
    )


class TableKey(ctypes.Structure):
    _fields_ = (("link", c_uint32), ("protocol", c_uint32))
