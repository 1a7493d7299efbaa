"""Makes one attempt to get a token from a command or an OAuth 2.0 server.

No failure's message quotes a source's output, since that may hold a secret.
"""

import asyncio
import base64
import contextlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple
from urllib.parse import quote_plus, urlencode, urlsplit

from ebpf_egress.config import secret_formats
from ebpf_egress.config.credential_files import UnusableCredential, read_credential
from ebpf_egress.config.credential_sources import CredentialSource, OAuth2Client
from ebpf_egress.config.secret_formats import DOCUMENT_BYTES
from ebpf_egress.config.settings import Settings

_OAUTH2_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied"),
)


class SourceFailed(Exception):
    """The message is the cause, fit to show an operator."""


class Fetched(NamedTuple):
    value: bytes
    lifetime: float | None
    """This is in seconds, if the source stated it."""


async def fetch_token(settings: Settings, source: CredentialSource, identity: str | None) -> Fetched:
    try:
        async with asyncio.timeout(source.timeout):
            if isinstance(source.fetch, OAuth2Client):
                return await _from_server(source.fetch, settings, source.timeout)
            return _read_output(await _run(source.fetch, source.name, identity))
    except TimeoutError:
        raise SourceFailed(f"it gave no answer in {source.timeout:g} s") from None
    except ValueError as error:
        raise SourceFailed(f"its answer {error}") from None


async def _run(argv: tuple[str, ...], name: str, identity: str | None) -> bytes:
    variables = {"EBPF_EGRESS_CREDENTIAL": name, "EBPF_EGRESS_IDENTITY": identity or ""}
    # With a file in place of a pipe, a helper that the command leaves running cannot hold up its answer.
    try:
        with open(os.memfd_create("credential"), "rb") as output:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=asyncio.subprocess.DEVNULL,
                env={**os.environ, **variables},
                cwd="/",
                start_new_session=True,
            )
            try:
                status = await _exit_status(process, output.fileno())
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status:
                raise SourceFailed(f"{argv[0]} ended with status {status}")
            return os.pread(output.fileno(), DOCUMENT_BYTES + 1, 0)
    except OSError as error:
        raise SourceFailed(f"{argv[0]} cannot be run ({error.strerror})") from None


async def _exit_status(process: asyncio.subprocess.Process, output: int) -> int:
    while os.fstat(output).st_size <= DOCUMENT_BYTES:
        if process.returncode is not None:
            return process.returncode
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.05):
                await process.wait()
    raise ValueError(f"is larger than {DOCUMENT_BYTES >> 10} KiB")


def _read_output(output: bytes) -> Fetched:
    """Take a bare secret, AWS's JSON, or the JSON in which GitHub and OAuth servers give a token."""
    value = secret_formats.trimmed(output)
    format = secret_formats.apparent_format(value)
    if format == "aws":
        return Fetched(value, _from_now(secret_formats.aws_keys(value).expiration))
    if document := secret_formats.json_object(value):
        return _token(document)
    secret_formats.check(value, format)
    return Fetched(value, None)


def _token(document: dict[str, object]) -> Fetched:
    token = document.get("access_token") or document.get("token")
    if not isinstance(token, str):
        raise ValueError('has no "access_token" or "token"')
    value = token.encode(errors="replace").strip()
    secret_formats.check(value, "text")
    if document.get("expires_in") is None:
        return Fetched(value, _from_now(secret_formats.moment(document, "expires_at")))
    try:
        return Fetched(value, float(str(document["expires_in"])))
    except ValueError:
        raise ValueError('has an "expires_in" that is not a number') from None


def _from_now(moment: float | None) -> float | None:
    return None if moment is None else moment - time.time()


async def _from_server(client: OAuth2Client, settings: Settings, timeout: float) -> Fetched:
    from http.client import HTTPException

    from ebpf_egress.proxy.http_client import http_connection

    answer: Future[tuple[int, bytes]] = Future()
    answer.set_running_or_notify_cancel()
    connection = http_connection(client.token_url, settings.proxy, settings.upstream_ca, timeout)

    def post() -> None:
        try:
            with contextlib.closing(connection):
                target = urlsplit(client.token_url)._replace(scheme="", netloc="", fragment="").geturl()
                connection.request("POST", target or "/", *_grant(client))
                response = connection.getresponse()
                answer.set_result((response.status, response.read(DOCUMENT_BYTES)))
        except UnusableCredential as error:
            answer.set_exception(SourceFailed(str(error)))
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            answer.set_exception(SourceFailed(f"{connection.host} cannot be reached ({cause})"))

    # In a pool of threads, a stalled server would hold up the others, and the daemon's exit.
    threading.Thread(target=post, daemon=True).start()
    try:
        status, body = await asyncio.wrap_future(answer)
    except asyncio.CancelledError:
        with contextlib.suppress(AttributeError, OSError):
            connection.sock.shutdown(socket.SHUT_RDWR)
        raise
    document = secret_formats.json_object(body) or {}
    if status != 200:  # A redirect is not followed, since it would take the client's secret elsewhere.
        code = f" ({document['error']})" if document.get("error") in _OAUTH2_ERRORS else ""
        raise SourceFailed(f"{connection.host} answered HTTP {status}{code}")
    return _token(document)


def _grant(client: OAuth2Client) -> tuple[str, dict[str, str]]:
    """Give the body and headers of a token request."""
    folder, name = os.path.split(client.client_secret_file)
    secret = read_credential(folder, None, name, "text").value
    form = {"grant_type": "client_credentials", "scope": client.scope, "audience": client.audience}
    headers = {
        "Content-Type": "application/x-www-form-urlencoded",
        "Accept": "application/json",
        "User-Agent": "ebpf-egress",
    }
    fields: dict[str, str | bytes] = {key: value for key, value in form.items() if value}
    if client.client_auth == "post":
        fields |= {"client_id": client.client_id, "client_secret": secret}
    else:
        pair = f"{quote_plus(client.client_id)}:{quote_plus(secret)}"
        headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
    return urlencode(fields), headers
