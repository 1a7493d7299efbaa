"""Finds and reads a credential's file, in the same way for the broker and for the daemon's health check."""

import codecs
import os
import re
import stat

CREDENTIAL_BYTES = 8 << 10

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")  # An HTTP header can hold any other byte.


class UnusableCredential(Exception):
    """The message names the file and what is wrong with it, and never shows any of its content."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"the credential file {path} {problem}")
        self.path = path


def read_credential(folder: str, identity: str | None, name: str) -> bytes:
    """Give the secret. An identity's own file that is unusable does not fall back to the shared one."""
    paths = [os.path.join(folder, name)]
    if identity and not {"", ".", ".."} & set(identity.split("/")):
        paths.insert(0, os.path.join(folder, identity, name))
    for path in paths:
        try:
            return _secret(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise UnusableCredential(path, f"cannot be read ({error.strerror})") from None
        except ValueError:
            raise UnusableCredential(path, "has a name that no file can have") from None
    raise UnusableCredential(paths[-1], "is missing" + (f", and so is {paths[0]}" if paths[1:] else ""))


def _secret(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for a writer.
        raise UnusableCredential(path, "is not a regular file")
    with open(path, "rb") as file:
        value = file.read(CREDENTIAL_BYTES + 1)
    if len(value) > CREDENTIAL_BYTES:
        raise UnusableCredential(path, f"is larger than {CREDENTIAL_BYTES >> 10} KiB")
    value = value.removeprefix(codecs.BOM_UTF8).strip()
    if not value:
        raise UnusableCredential(path, "is empty")
    if _CONTROL_CHARACTER.search(value):
        raise UnusableCredential(path, "has several lines or a control character")
    return value
