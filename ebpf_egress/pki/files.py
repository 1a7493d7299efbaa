"""Names the CA's files, and tells when a file has been changed or replaced."""

import os

KEY_FILE = "ca-key.pem"
CERTIFICATE_FILE = "ca.pem"

FileVersion = tuple[int, int, int, int] | None


def file_version(path: str) -> FileVersion:
    """Give a value that changes with the file's content or mode. It is None if there is no such file."""
    try:
        held = os.stat(path)
    except OSError:
        return None
    return held.st_ino, held.st_mode, held.st_size, held.st_ctime_ns
