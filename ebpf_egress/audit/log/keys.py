"""Keeps the node's Ed25519 signing key, and checks signatures against the keys that a reader trusts.

A public key is written as the base64 of its 32 bytes. When the key is rotated, the old one signs the new one
and is destroyed. Whoever trusts an old key can follow those endorsements to the present one.
"""

import base64
import contextlib
import fcntl
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

import msgspec

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.events import Endorsement

if TYPE_CHECKING:
    pass

FILE = "signing-key.json"
_PEM_FILE_BYTES = 1 << 20
_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----(.*?)-----END PUBLIC KEY-----", re.DOTALL)


class _KeyFile(msgspec.Struct):
    v: Literal[1]
    private: bytes
    endorsements: list[Endorsement]


class SigningKey:
    def __init__(self, private: bytes, endorsements: list[Endorsement]) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._private: Ed25519PrivateKey = Ed25519PrivateKey.from_private_bytes(private)
        self.public = _text(self._private.public_key().public_bytes_raw())
        self.endorsements = endorsements
        """These lead from the node's first key to this one."""

    def sign(self, message: bytes) -> str:
        return _text(self._private.sign(message))


class NodeKey:
    """The key is made on first need, and read again when its file changes."""

    def __init__(self, state_dir: str) -> None:
        self._folder, self._path = state_dir, os.path.join(state_dir, FILE)
        self._loaded: tuple[int, SigningKey] | None = None

    def current(self) -> SigningKey:
        with self._errors():
            if not os.path.lexists(self._path):
                with self._locked():
                    if not os.path.lexists(self._path):
                        self._store(_KeyFile(1, os.urandom(32), []))
            changed = os.stat(self._path).st_ctime_ns
            if self._loaded is None or self._loaded[0] != changed:
                with open(self._path, "rb") as file:
                    stored = msgspec.json.decode(file.read(), type=_KeyFile)
                self._loaded = changed, SigningKey(stored.private, stored.endorsements)
            return self._loaded[1]

    def rotate(self) -> SigningKey:
        self.current()
        with self._errors(), self._locked():
            old, private = self.current(), os.urandom(32)
            public = SigningKey(private, []).public
            endorsement = Endorsement(public, old.public, old.sign(_endorsing(public)))
            self._store(_KeyFile(1, private, [*old.endorsements, endorsement]))
        self._loaded = None
        return self.current()

    def _store(self, stored: _KeyFile) -> None:
        draft = self._path + ".new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(stored))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, self._path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "; run as root" if isinstance(error, PermissionError) else ""
            raise EgressError(f"cannot use the signing key {self._path}: {error.strerror}{hint}") from None
        except (msgspec.DecodeError, ValueError):
            raise EgressError(
                f"the signing key {self._path} is damaged; restore it, or remove it to have a new one made"
            ) from None


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _endorsing(public: str) -> bytes:
    return b"ebpf-egress key v1\n" + public.encode()


def is_signed(public: str, signature: str, message: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public, validate=True))
        key.verify(base64.b64decode(signature, validate=True), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def endorsed(trusted: frozenset[str], endorsements: Iterable[Endorsement]) -> frozenset[str]:
    """Add each key that a trusted one has signed. The endorsements come oldest first."""
    for new, old, signature in map(msgspec.structs.astuple, endorsements):
        if new not in trusted and old in trusted and is_signed(old, signature, _endorsing(new)):
            trusted |= {new}
    return trusted


def as_pem(public: str) -> str:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public))
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()


def read_public(paths: Iterable[str]) -> frozenset[str]:
    """Give every public key in these PEM files."""
    return functools.reduce(frozenset.union, map(_read_pem, paths), frozenset())


def _read_pem(path: str) -> frozenset[str]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_der_public_key

    try:
        with open(path, "rb") as file:
            # Without its zero bytes, a file that was saved as UTF-16 reads as ASCII.
            blocks = _PEM.findall(file.read(_PEM_FILE_BYTES).replace(b"\0", b""))
        keys = [load_der_public_key(base64.b64decode(block)) for block in blocks]
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidInput(f"{path}: a public key in it is damaged") from None
    found = [_text(key.public_bytes_raw()) for key in keys if isinstance(key, Ed25519PublicKey)]
    if not found:
        raise InvalidInput(f"{path}: no Ed25519 public key in PEM; `ebpf-egress key` prints the node's")
    return frozenset(found)
