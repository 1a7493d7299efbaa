"""Reads policy files. A command does this with its own rights: the daemon reads no file for a caller."""

import os

from ebpf_egress.errors import InvalidInput

READ_LIMIT = (4 << 20) + 1  # This is one byte more than the parser takes, so that it can report the excess.
FOLDER_LIMIT = 2000


def read_sources(path: str) -> list[tuple[str, bytes]]:
    """Give the name and contents of a file, or of each of a folder's YAML files in order of name."""
    try:
        names = [path]
        if os.path.isdir(path):
            listed = (name for name in os.listdir(path) if not name.startswith("."))
            names = sorted(os.path.join(path, n) for n in listed if n.lower().endswith((".yaml", ".yml")))
        if len(names) > FOLDER_LIMIT:
            raise InvalidInput(f"{path}: a folder may hold at most {FOLDER_LIMIT} YAML files")
        return [(name, _read(name)) for name in names]
    except OSError as error:
        raise InvalidInput(f"{error.filename or path}: cannot read it: {error.strerror}") from None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(READ_LIMIT)
