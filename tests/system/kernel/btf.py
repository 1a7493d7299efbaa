"""This reads the structs and enums of a compiled object from its BTF, with libbpf."""

import ctypes
import os
import struct
from ctypes import c_char_p, c_int64, c_uint32, c_void_p
from typing import NamedTuple

STRUCT, ENUM = 4, 6
HEAD, MEMBER, ENUMERATOR = struct.Struct("=III"), struct.Struct("=III"), struct.Struct("=Ii")


class Field(NamedTuple):
    name: str
    offset: int
    size: int


class Struct(NamedTuple):
    size: int
    fields: list[Field]
    inner: dict[str, str]  # For each field that is a struct, this has the struct's name.


class Types(NamedTuple):
    structs: dict[str, Struct]
    enums: dict[str, dict[str, int]]
    keys: set[str]  # These structs are a map's key.


def read(path):
    lib = ctypes.CDLL("libbpf.so.1")
    for name, (result, *arguments) in {
        "btf__parse": (c_void_p, c_char_p, c_void_p),
        "btf__free": (None, c_void_p),
        "btf__type_cnt": (c_uint32, c_void_p),
        "btf__type_by_id": (c_void_p, c_void_p, c_uint32),
        "btf__name_by_offset": (c_char_p, c_void_p, c_uint32),
        "btf__resolve_size": (c_int64, c_void_p, c_uint32),
    }.items():
        getattr(lib, name).restype, getattr(lib, name).argtypes = result, arguments
    btf = lib.btf__parse(os.fsencode(path), None)
    assert btf, f"{path} has no BTF"

    def text(offset):
        return lib.btf__name_by_offset(btf, offset).decode()

    def head(number):
        """Return a type's name, kind, count of members, and its size or the type that it points to."""
        name, info, size = HEAD.unpack(ctypes.string_at(lib.btf__type_by_id(btf, number), HEAD.size))
        return text(name), info >> 24 & 31, info & 0xFFFF, size

    def items(number, layout):
        at = lib.btf__type_by_id(btf, number) + HEAD.size
        return [
            (text(name), *rest)
            for name, *rest in layout.iter_unpack(ctypes.string_at(at, head(number)[2] * layout.size))
        ]

    types = Types({}, {}, set())
    for number in range(1, lib.btf__type_cnt(btf)):
        name, kind, _, size = head(number)
        if kind == ENUM:
            types.enums[name] = dict(items(number, ENUMERATOR))
        elif kind == STRUCT and name:
            members = items(number, MEMBER)
            fields = [Field(field, bits // 8, lib.btf__resolve_size(btf, of)) for field, of, bits in members]
            inner = {field: head(of)[0] for field, of, _ in members if head(of)[1] == STRUCT}
            types.structs[name] = Struct(size, fields, inner)
        elif kind == STRUCT:  # A struct with no name is a map's definition.
            pointed = [head(head(of)[3]) for field, of, _ in items(number, MEMBER) if field == "key"]
            types.keys.update(key[0] for key in pointed if key[1] == STRUCT)
    lib.btf__free(btf)
    return types
