"""Checks a secret against the format that its rule needs. No message here shows any of a secret."""

import codecs
import json
import os
import re
from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import ssl

SecretFormat = Literal["text", "aws", "pem"]

TEXT_BYTES = 8 << 10
DOCUMENT_BYTES = 64 << 10
SHORTEST_MASKED = 6

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")  # An HTTP header can hold any other byte.
_SUSPECT = (
    (rb"(?i)(bearer|basic|token|authorization:) ", "starts with a word that the broker adds itself"),
    (rb"(export +)?[A-Z][A-Z0-9_]* *= *[^=]", "looks like a variable's assignment, NAME=value"),
    (rb"""["'`].*["'`]$|\xe2\x80[\x98\x9c]""", "is in quotes"),
    (rb".*[\x80-\xff]", "has a character that is not ASCII, such as a zero-width or no-break space"),
    (rb".{0,%d}$" % (SHORTEST_MASKED - 1), "is too short to be masked in responses"),
)


class AwsKeys(NamedTuple):
    access_key_id: str
    secret_access_key: str
    session_token: str | None
    expiration: float | None


def trimmed(content: bytes) -> bytes:
    return content.removeprefix(codecs.BOM_UTF8).strip()


def check(value: bytes, format: SecretFormat) -> None:
    """Raise ValueError with the rest of a sentence whose subject is the secret."""
    most = TEXT_BYTES if format == "text" else DOCUMENT_BYTES
    if len(value) > most:
        raise ValueError(f"is larger than {most >> 10} KiB")
    if not value:
        raise ValueError("is empty")
    if format == "aws":
        aws_keys(value)
    elif format == "pem":
        import ssl

        load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), value)
    elif _CONTROL_CHARACTER.search(value):
        raise ValueError("has several lines or a control character")


def apparent_format(value: bytes) -> SecretFormat:
    """Guess the format, for a secret that no rule is at hand for."""
    if b"-----BEGIN " in value:
        return "pem"
    return "aws" if value.startswith(b"{") and b'"SecretAccessKey"' in value else "text"


def suspicion(value: bytes) -> str | None:
    """Say why a usable text is probably not what its owner meant to save."""
    return next((problem for pattern, problem in _SUSPECT if re.match(pattern, value)), None)


def aws_keys(value: bytes) -> AwsKeys:
    """Read the JSON that AWS's `credential_process` prints."""
    document = json_object(value)
    if document is None:
        raise ValueError('is not the JSON of `credential_process`, with "AccessKeyId" and "SecretAccessKey"')

    def text(key: str) -> str:
        found = document.get(key)
        if not isinstance(found, str) or not re.fullmatch(rf"[ -~]{{1,{TEXT_BYTES}}}", found):
            raise ValueError(f'has no usable "{key}"')
        return found

    token = text("SessionToken") if document.get("SessionToken") else None
    expiration = moment(document, "Expiration")
    return AwsKeys(text("AccessKeyId"), text("SecretAccessKey"), token, expiration)


def json_object(value: bytes) -> dict[str, object] | None:
    try:
        document = json.loads(value)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def moment(document: dict[str, object], key: str) -> float | None:
    """Read a time as RFC 3339 writes it, or give None if the key has no value."""
    if not document.get(key):
        return None
    try:
        time = datetime.fromisoformat(str(document[key]).upper())
        if time.tzinfo:
            return time.timestamp()
    except ValueError:
        pass
    raise ValueError(f'has an "{key}" that is not a date, time and zone')


def load_certificate(context: "ssl.SSLContext", pem: bytes) -> None:
    # `ssl` loads keys only by path. This one names memory, so the key never touches a disk.
    with open(os.memfd_create("client-certificate"), "wb", buffering=0) as file:
        file.write(pem + b"\n")
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except OSError:
            raise ValueError("is not a PEM certificate chain with its own unencrypted private key") from None
