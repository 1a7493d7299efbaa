"""Replaces a file so that no reader sees half of it."""

import os
import secrets


def replace(path: str, data: bytes, mode: int = 0o644) -> None:
    """This follows no link at `path`, which may lie in a folder that a pod can write."""
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".draft-{secrets.token_hex(8)}")
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            os.rename(draft, path)
        except OSError:
            os.unlink(draft)
            raise
    entry = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(entry)
    finally:
        os.close(entry)


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
