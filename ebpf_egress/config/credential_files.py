"""Finds, reads and writes a credential's file, in the same way for the broker, the daemon and commands."""

import contextlib
import os
import stat
import tempfile
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ebpf_egress.config import secret_formats
from ebpf_egress.config.secret_formats import DOCUMENT_BYTES, SecretFormat

SHARED = "shared"
MOST_SURVEYED = 10_000


class UnusableCredential(Exception):
    """The message names the file and what is wrong with it, and never shows any of its content."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"the credential file {path} {problem}")
        self.path = path


class NearMiss(UnusableCredential):
    """An identity has no file of its own, but one that is spelt almost like it has."""


class FileSecret(NamedTuple):
    value: bytes
    path: str
    owner: str
    """This is the identity whose file it is, or SHARED."""

    @property
    def warning(self) -> str | None:
        """Ask this only of a text."""
        problem = secret_formats.suspicion(self.value)
        return problem and f"the credential file {self.path} {problem}, and is sent as it is"


def read_credential(folder: str, identity: str | None, name: str, format: SecretFormat) -> FileSecret:
    """Give the secret. An identity's own file that is unusable does not fall back to the shared one."""
    shared, own = os.path.join(folder, name), None
    if identity and not {"", ".", ".."} & set(identity.split("/")):
        own = os.path.join(folder, identity, name)
        if value := _read(own, format):
            return FileSecret(value, own, identity)
    if identity and (near := next(_spelt_alike(folder, [*filter(None, identity.split("/")), name]), None)):
        raise NearMiss(near, f'is a near miss for the identity "{identity}", so the shared one is not used')
    if value := _read(shared, format):
        return FileSecret(value, shared, SHARED)
    raise UnusableCredential(shared, "is missing" + (f", and so is {own}" if own else ""))


def write_credential(folder: str, identity: str | None, name: str, value: bytes) -> FileSecret:
    """Replace the file in one step, so that no request sees half of it. Only its owner can read it."""
    home = os.path.join(folder, identity) if identity else folder
    os.makedirs(folder, 0o700, exist_ok=True)
    os.makedirs(home, 0o700, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=".", dir=home)
    try:
        with open(descriptor, "wb") as file:
            file.write(value + b"\n")
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, os.path.join(home, name))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
    return FileSecret(value, os.path.join(home, name), identity or SHARED)


def survey(folder: str) -> Iterator[str]:
    """Say what is wrong or suspect in each file, whether or not a run needs it."""
    seen = 0
    for home, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (os.path.join(home, name) for name in sorted(files) if not name.startswith(".")):
            if (seen := seen + 1) > MOST_SURVEYED:
                yield f"{folder} has more than {MOST_SURVEYED} files, and the rest were not checked"
                return
            try:
                value = _read(path, None)
            except UnusableCredential as error:
                yield str(error)
                continue
            is_text = value and secret_formats.apparent_format(value) == "text"
            if value and is_text and (warning := FileSecret(value, path, SHARED).warning):
                yield warning


def _read(path: str, format: SecretFormat | None) -> bytes | None:
    """Give None if there is no such file."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for a writer.
            raise UnusableCredential(path, "is not a regular file")
        with open(path, "rb") as file:
            content = file.read(DOCUMENT_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnusableCredential(path, f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise UnusableCredential(path, "has a name that no file can have") from None
    value = content if len(content) > DOCUMENT_BYTES else secret_formats.trimmed(content)
    try:
        secret_formats.check(value, format or secret_formats.apparent_format(value))
    except ValueError as error:
        raise UnusableCredential(path, str(error)) from None
    return value


def _spelt_alike(folder: str, parts: list[str]) -> Iterator[str]:
    """Yield each path that differs from these parts only in case, spaces or Unicode form."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    wanted = _folded(parts[0])
    for path in (os.path.join(folder, name) for name in sorted(names) if _folded(name) == wanted):
        yield from _spelt_alike(path, parts[1:]) if parts[1:] else [path]


def _folded(name: str) -> str:
    if not name.isascii():
        name = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return "".join(name.casefold().split())
