"""A bundle is read however it was saved, and a file that is no bundle gives a cause."""

import os

import pytest

from ebpf_egress.config.roots import BUNDLE_BYTES, merged_roots, read_roots
from ebpf_egress.lab.authority import Authority


@pytest.fixture
def pem(tmp_path):
    return Authority(tmp_path / "ca").path.read_bytes()


@pytest.mark.parametrize(
    "save",
    [
        lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"),
        lambda pem: b"# Issuer: caf\xe9\n" + pem.rstrip(),
        lambda pem: pem.replace(b"\n", b" \n  "),
        lambda pem: pem + pem[:200],
    ],
)
def test_a_bundle_reads_the_same_however_it_was_saved(tmp_path, pem, save):
    (tmp_path / "saved").write_bytes(save(pem))
    assert read_roots(str(tmp_path / "saved")) == [pem]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b"\x30\x82"), "no PEM certificate"),
        (lambda path: path.write_bytes(bytes(BUNDLE_BYTES + 1)), "larger than 4 MiB"),
    ],
)
def test_another_file_is_refused_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "file")
    with pytest.raises(ValueError, match=cause):
        read_roots(str(tmp_path / "file"))


def test_a_merge_has_each_root_once_and_is_not_made_for_nothing():
    assert merged_roots([b"a", b"b"], [b"b", b"c"]) == b"abc"
    assert merged_roots([b"a", b"b"], [b"b"]) is None
