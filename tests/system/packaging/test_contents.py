"""The wheel holds and declares what it should, and the image is built from files that it copies."""

import ast
import email
import re
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import PurePath

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def metadata(files):
    [text] = (content for name, content in files.items() if name.endswith(".dist-info/METADATA"))
    return email.message_from_bytes(text)


def imported_packages(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_exactly_what_the_package_imports(files, metadata):
    sources = [content for name, content in files.items() if name.endswith(".py")]
    imported = {package for source in sources for package in imported_packages(source)}
    third_party = imported - sys.stdlib_module_names - {"ebpf_egress"}
    # Other distributions share these two namespaces.
    providers = packages_distributions() | {"google": ["protobuf"], "opentelemetry": ["opentelemetry-proto"]}
    needed = {canonicalize_name(name) for package in third_party for name in providers[package]}
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    for_users = (r for r in requirements if not r.marker or r.marker.evaluate({"extra": "aws"}))
    assert needed == {canonicalize_name(r.name) for r in for_users}


def test_the_wheel_has_the_compiled_programs_and_no_c_source(files):
    assert files["ebpf_egress/kernel/egress.bpf.o"].startswith(b"\x7fELF")
    assert [name for name in files if name.endswith((".c", ".h"))] == []


def test_the_wheel_carries_every_licence(files, metadata):
    carried = {name.partition("/licenses/")[2]: text for name, text in files.items() if "/licenses/" in name}
    assert carried == {name: (REPOSITORY / name).read_bytes() for name in ("LICENSE", "bpf/LICENSE")}
    of_programs = re.search(r"SPDX-License-Identifier: (.+) \*/", (REPOSITORY / "bpf/egress.c").read_text())
    assert metadata["License-Expression"] == f"Apache-2.0 AND ({of_programs[1]})"


def test_the_containerfile_copies_what_it_builds(metadata):
    text = (REPOSITORY / "Containerfile").read_text()
    copied = [name for names in re.findall(r"^COPY (?!--)(.+) /src/", text, re.M) for name in names.split()]
    used = [*re.findall(r"/src/(\S+)", text), *metadata.get_all("License-File")]
    assert "cni/plugin.c" in used
    for name in used:
        assert (REPOSITORY / name).exists(), name
        assert any(PurePath(name).is_relative_to(source) for source in copied), name
