"""Looks at processes that are not the test's own children."""

from pathlib import Path


def has_exited(pid):
    """An orphan stays a zombie until the machine's init reaps it, so that counts as an exit too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True
