"""Python's copies of the kernel's structs, enums and constants must match what the compiler made."""

import ctypes
import enum
import re
import socket

import pytest

from ebpf_egress.kernel import cgroups, control, orig_dst, programs, structs, tables
from ebpf_egress.kernel.links import structs as link_structs
from ebpf_egress.model.dimensions import TERMINAL_REASONS
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import API_ADDRESS
from tests.support.paths import REPOSITORY
from tests.system.kernel import btf

SOURCE = "".join(header.read_text() for header in (REPOSITORY / "bpf").rglob("*.h"))


def mirrors(base):
    found = [
        value
        for module in (structs, link_structs, tables)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
    ]
    assert found
    return pytest.mark.parametrize("mirror", found, ids=c_name)


def c_name(mirror):
    return re.sub(r"(?<=.)(?=[A-Z])", "_", mirror.__name__).lower().removeprefix("c_")


@pytest.fixture(scope="module")
def types():
    return btf.read(programs.OBJECT)


def place(types, path):
    """Find the bytes that a field such as `control_request.debit.to.run` takes in the outermost struct."""
    holder, *names = path.split(".")
    start = 0
    for name in names:
        field = next(field for field in types.structs[holder].fields if field.name == name)
        start, holder = start + field.offset, types.structs[holder].inner.get(name)
    return slice(start, start + field.size)


def filled(types, outer, values):
    """Build a struct as the kernel holds it, with these fields set."""
    raw = bytearray(types.structs[outer].size)
    for path, value in values.items():
        at = place(types, f"{outer}.{path}")
        assert isinstance(value, int) or len(value) == at.stop - at.start
        raw[at] = value.to_bytes(at.stop - at.start, "little") if isinstance(value, int) else value
    return bytes(raw)


def widest(types, outer, paths):
    """Give each field a value of its own that uses all its bytes."""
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
        if type(value) is type(structs.CFlow)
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


def test_the_same_reasons_end_a_run_in_the_kernel_and_in_the_table():
    (cases,) = re.findall(r"bool ends_run\(.*?switch \(reason\) \{(.*?)return true;\s+default:", SOURCE, re.S)
    assert {Reason[name] for name in re.findall(r"case (\w+):", cases)} == TERMINAL_REASONS


def test_a_packed_request_is_the_kernels(types):
    order = ["operation", "state", "expires"]
    order += [f"debit.to.{name}" for name in ("run", "name", "address", "port", "kind")]
    values = widest(types, "control_request", [*order, "debit.bytes", "debit.rule", "debit.requests"])
    values["debit.to.address"] = values["debit.to.address"].to_bytes(16, "little")
    assert control.REQUEST.pack(*values.values()) == filled(types, "control_request", values)


def test_a_debits_outcome_is_read_from_where_the_kernel_puts_it(types):
    names = ("debit.bytes", "debit.first", "bytes_left", "destinations_left", "deadline")
    values = widest(types, "control_request", names)
    assert control.OUTCOME.unpack(filled(types, "control_request", values)) == tuple(values.values())


def test_a_packed_orig_dst_key_is_the_kernels(types):
    values = widest(types, "orig_dst_key", ["sandbox", "nonce", "source_port", "protocol"])
    values["nonce"] = b"abcd"
    assert orig_dst.KEY.pack(*values.values()) == filled(types, "orig_dst_key", values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("REQUEST_AT", control.REQUEST_AT),
        ("FIRST_CLASS", structs.FIRST_CLASS),
        ("MOST_ANCESTORS", structs.MOST_ANCESTORS),
        ("CGROUP_DEPTH", cgroups.DEPTH_LIMIT),
        ("EVICTION_SLOTS", orig_dst.EVICTION_SLOTS),
        ("DNS_TABLE", link_structs.DNS_TABLE),
        ("API_ADDRESS", int.from_bytes(socket.inet_aton(API_ADDRESS))),
    ],
)
def test_a_constant_is_the_kernels(name, value):
    """BTF has no macros, so these are read from the source."""
    assert [int(text, 0) for text in re.findall(rf"#define {name} (\w+)", SOURCE)] == [value]
