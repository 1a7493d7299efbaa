"""Python's mirrors of the kernel's structs, enums and constants, against what the compiler made of them."""

import ctypes
import enum
import re
import socket
from pathlib import Path

import pytest

from ebpf_egress.kernel import cgroups, ledger, programs, structs
from ebpf_egress.kernel import orig_dst as tickets
from ebpf_egress.kernel.links import structs as link_structs
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node import workers as pool
from tests.system.kernel import btf

SOURCE = Path(__file__).parents[3] / "bpf"


def mirrors(base):
    found = [
        value
        for module in (structs, link_structs)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
    ]
    assert found
    return pytest.mark.parametrize("mirror", found, ids=c_name)


def c_name(mirror):
    return re.sub(r"(?<=.)(?=[A-Z])", "_", mirror.__name__).lower()


@pytest.fixture(scope="module")
def types():
    return btf.read(programs.OBJECT)


def place(types, path):
    """The bytes that a field such as `request.debit.to.run` takes in the outermost struct."""
    holder, *names = path.split(".")
    start = 0
    for name in names:
        field = next(field for field in types.structs[holder].fields if field.name == name)
        start, holder = start + field.offset, types.structs[holder].inner.get(name)
    return slice(start, start + field.size)


def filled(types, outer, values):
    """A struct as the kernel holds it, with these fields set."""
    raw = bytearray(types.structs[outer].size)
    for path, value in values.items():
        at = place(types, f"{outer}.{path}")
        assert isinstance(value, int) or len(value) == at.stop - at.start
        raw[at] = value.to_bytes(at.stop - at.start, "little") if isinstance(value, int) else value
    return bytes(raw)


def widest(types, outer, paths):
    """For each field a value of its own that uses all its bytes."""
    places = {path: place(types, f"{outer}.{path}") for path in paths}
    return {path: int.from_bytes(range(at.start + 1, at.stop + 1), "little") for path, at in places.items()}


@mirrors(ctypes.Structure)
def test_a_struct_has_the_kernels_fields_in_the_kernels_places(types, mirror):
    compiled = types.structs[c_name(mirror)]
    fields = [(name, getattr(mirror, name).offset, ctypes.sizeof(kind)) for name, kind in mirror._fields_]
    inner = {name: c_name(kind) for name, kind in mirror._fields_ if issubclass(kind, ctypes.Structure)}
    assert fields == compiled.fields
    assert ctypes.sizeof(mirror) == compiled.size
    assert inner == {name: of for name, of in compiled.inner.items() if of != "bpf_spin_lock"}


@mirrors(ctypes.Structure)
def test_a_struct_has_no_hidden_padding(types, mirror):
    """In a key it would hold whatever was on the stack, and the lookup would miss."""
    compiled = types.structs[c_name(mirror)]
    assert sum(field.size for field in compiled.fields) == compiled.size


def test_every_key_of_a_map_is_mirrored(types):
    mirrored = {
        c_name(value)
        for value in (vars(structs) | vars(link_structs)).values()
        if type(value) is type(structs.Flow)
    }
    assert "grant_key" in types.keys
    assert types.keys <= mirrored


@mirrors(enum.Enum)
def test_an_enum_has_the_kernels_numbers(types, mirror):
    compiled = {name.partition("_")[2]: number for name, number in types.enums[c_name(mirror)].items()}
    assert {name: int(member) for name, member in mirror.__members__.items()} == compiled


def test_the_kernels_reasons_are_in_the_one_table(types):
    assert types.enums["reason"].items() <= {reason.name: int(reason) for reason in Reason}.items()
    assert max(Reason) < 256  # an event has one byte for it


def test_a_packed_request_is_the_kernels(types):
    order = ["operation", "state", "expires"]
    order += [f"debit.to.{name}" for name in ("run", "name", "address", "port", "kind")]
    values = widest(types, "request", [*order, "debit.bytes", "debit.rule"])
    values["debit.to.address"] = values["debit.to.address"].to_bytes(16, "little")
    assert ledger.REQUEST.pack(*values.values()) == filled(types, "request", values)


def test_a_debits_outcome_is_read_from_where_the_kernel_puts_it(types):
    names = ("bytes", "first", "destinations_used", "bytes_used")
    values = widest(types, "request", [f"debit.{name}" for name in names])
    assert ledger.OUTCOME.unpack(filled(types, "request", values)) == tuple(values.values())


def test_a_packed_ticket_key_is_the_kernels(types):
    values = widest(types, "ticket_key", ["sandbox", "nonce", "source_port", "protocol"])
    values["nonce"] = b"abcd"
    assert tickets.KEY.pack(*values.values()) == filled(types, "ticket_key", values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("REQUEST_AT", ledger.REQUEST_AT),
        ("CGROUP_DEPTH", cgroups.DEPTH_LIMIT),
        ("API_ADDRESS", int.from_bytes(socket.inet_aton(pool.API_ADDRESS))),
    ],
)
def test_a_constant_is_the_kernels(name, value):
    """BTF has no macros, so these are read from the source."""
    source = "".join(header.read_text() for header in SOURCE.glob("*.h"))
    assert [int(text, 0) for text in re.findall(rf"#define {name} (\w+)", source)] == [value]
