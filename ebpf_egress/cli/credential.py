"""The `credential` command stores a secret where the broker reads it."""

import argparse
import getpass
import json
import os
import sys

from ebpf_egress.client.inside import refuse_inside_sandbox
from ebpf_egress.config import scalars, secret_formats, settings
from ebpf_egress.config.credential_files import write_credential
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.policy.credentials import credential_name
from ebpf_egress.text import printable


def configure_credential(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    store = actions.add_parser("set", help="store the secret on standard input in credentials_dir")
    store.add_argument("name", metavar="NAME", help="the name that contracts give it")
    store.add_argument("--identity", metavar="WHO", help="store it for this identity alone")
    store.add_argument("--json", action="store_true", help="print the file's path and any warning, as JSON")


def credential_command(args: argparse.Namespace) -> int:
    refuse_inside_sandbox()
    node = settings.load()
    name, identity = _name(args.name), _identity(args.identity)
    if any(source.name == name for source in node.credentials):
        raise InvalidInput(f'"{name}" has a source in {node.file}, so a file of that name would not be used')
    if os.geteuid():
        raise EgressError("only root may read a credential's file, so storing one needs root; use sudo")
    value = secret_formats.trimmed(_read_input(name))
    format = secret_formats.apparent_format(value)
    try:
        secret_formats.check(value, format)
        stored = write_credential(node.credentials_dir, identity, name, value)
    except ValueError as error:
        raise InvalidInput(f"the secret on standard input {error}; nothing was stored") from None
    except OSError as error:
        raise EgressError(f"cannot store the secret in {node.credentials_dir}: {error.strerror}") from None
    warning = stored.warning if format == "text" else None
    if args.json:
        print(json.dumps({"path": stored.path, "warning": warning}))
        return 0
    if warning:
        print(printable(f"warning: {warning}"), file=sys.stderr)
    print(printable(f"stored {stored.path}"))
    return 0


def _name(text: str) -> str:
    try:
        return credential_name(text)
    except ValueError as error:  # The text is left out, in case it is the secret itself.
        raise InvalidInput(f"NAME: {error}") from None


def _identity(text: str | None) -> str | None:
    try:
        if text is not None and "" in text.strip().split("/"):
            raise ValueError("it cannot be empty or have an empty part")
        return text and scalars.identity(text.strip())
    except ValueError as error:
        raise InvalidInput(f"--identity: {error}") from None


def _read_input(name: str) -> bytes:
    if sys.stdin.isatty():
        try:
            return os.fsencode(getpass.getpass(f"Secret for {name}: "))
        except EOFError:
            return b""
    return sys.stdin.buffer.read(2 * secret_formats.DOCUMENT_BYTES)
