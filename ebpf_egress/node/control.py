"""The control socket: who may call, and how a request becomes a call."""

import asyncio
import contextlib
import inspect
import json
import os
import socket
import struct
import types
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from ebpf_egress import errors
from ebpf_egress.client.transport import MESSAGE_LIMIT, VERSION
from ebpf_egress.config import paths
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.runs.registry import logger

REQUEST_SECONDS = 10
MOST_CALLERS = 8192  # each `wait` is one
_KINDS = (errors.UnknownRun, InvalidInput, errors.CannotEnforce, EgressError)


class NeedFile(Exception):
    """The caller has not sent this yet."""


class Caller:
    def __init__(self, pid: int, uid: int, files: dict[str, Any]) -> None:
        self.pid, self.uid, self._files = pid, uid, files

    def read(self, path: str) -> list[tuple[str, bytes]]:
        if path not in self._files:
            raise NeedFile(path)
        try:
            return [(_plain(name), data.encode("latin-1")) for name, data in self._files[path]]
        except (AttributeError, TypeError, ValueError):
            raise InvalidInput("the request's files are not a list of names and contents") from None

    @property
    def size(self) -> int:
        return sum(len(data) for path in self._files for _, data in self.read(path))

    def fields(self) -> dict[str, Any]:
        """Who the kernel says is calling, and whom sudo says that it was called by."""
        found: dict[str, Any] = {"uid": self.uid}
        with (
            contextlib.suppress(OSError, StopIteration, ValueError),
            open(f"/proc/{self.pid}/environ", "rb") as f,
        ):
            if self.uid == 0:
                found["sudo_uid"] = int(
                    next(v[9:] for v in f.read().split(b"\0") if v.startswith(b"SUDO_UID="))
                )
        return found


def _plain(name: str) -> str:
    """A file name need not be UTF-8, but the log is."""
    return name.encode(errors="backslashreplace").decode()


Operation = Callable[..., Awaitable[Any]]


def parse_request(
    line: bytes, operations: dict[str, Operation]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The operation, its arguments and the files. Raises InvalidInput for anything but a call that fits."""
    try:
        request = json.loads(line)
        orjson.dumps(request["args"])  # refuses what the log could not hold: half a character, deep nesting
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InvalidInput("the request is not a JSON object with `args` of well-formed text") from None
    if request.get("v") != VERSION:
        raise InvalidInput(
            f"this daemon speaks version {VERSION} of the control protocol; restart or upgrade it"
        )
    name, args, files = request.get("op"), request["args"], request.get("files", {})
    if not (
        isinstance(name, str) and name in operations and isinstance(args, dict) and isinstance(files, dict)
    ):
        raise InvalidInput("the request names no operation that this daemon has")
    parameters = dict(inspect.signature(operations[name]).parameters)
    del parameters["caller"]
    for key in sorted(args.keys() | {key for key, p in parameters.items() if p.default is p.empty}):
        if key not in parameters or key not in args or not _fits(args[key], parameters[key].annotation):
            raise InvalidInput(f'{name}: the argument "{key[:64]}" is unknown, missing or of the wrong type')
    return name, args, files


def _fits(value: object, wanted: Any) -> bool:
    origin, within = typing.get_origin(wanted), typing.get_args(wanted)
    if origin is types.UnionType:
        return any(_fits(value, option) for option in within)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, within[0]) for item in value)
    return isinstance(value, origin or wanted) and not (isinstance(value, str) and "\0" in value)


class ControlServer:
    def __init__(self, operations: dict[str, Operation], inside_run: Callable[[int], bool]) -> None:
        self.callers = 0
        self._operations, self._inside_run = operations, inside_run

    async def open(self, state_dir: str, group: int | None) -> None:
        """The socket's mode says who may call. It appears under its name only once it has that mode."""
        self._path = os.path.join(state_dir, paths.CONTROL_SOCKET)
        folder = os.open(state_dir, os.O_PATH)
        staged = f"/proc/self/fd/{folder}/{paths.CONTROL_SOCKET}.new"
        try:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(staged)
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(staged)
            os.chown(staged, 0, 0 if group is None else group)
            os.chmod(staged, 0o600 if group is None else 0o660)
            self._server = await asyncio.start_unix_server(
                self._serve, sock=listener, limit=MESSAGE_LIMIT, backlog=1024
            )
            os.rename(staged, self._path)
        finally:
            os.close(folder)

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.callers += 1
        try:
            answer = await self._answer(reader, writer)
            async with asyncio.timeout(REQUEST_SECONDS):
                writer.write(json.dumps(answer).encode() + b"\n")
                writer.close()
                await writer.wait_closed()
        except (OSError, RuntimeError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self.callers -= 1

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> dict[str, Any]:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        try:
            if self._inside_run(pid):
                raise EgressError("the daemon takes no orders from inside a sandbox")
            if self.callers > MOST_CALLERS:
                raise EgressError(f"the daemon has {MOST_CALLERS} callers, which is the limit")
            name, args, files = parse_request(await _read_line(reader), self._operations)
            work = asyncio.ensure_future(self._operations[name](Caller(pid, uid, files), **args))
            if name == "wait":  # the others are short, and must not be left half done
                hung_up = asyncio.ensure_future(reader.read(1))
                hung_up.add_done_callback(lambda done: (done.cancelled() or done.exception(), work.cancel()))
                work.add_done_callback(lambda _: hung_up.cancel())
            return {"result": await work}
        except NeedFile as need:
            return {"need": need.args[0]}
        except EgressError as error:
            return {"error": next(k for k in _KINDS if isinstance(error, k)).__name__, "message": str(error)}
        except Exception as error:
            logger.exception("a request failed")
            return {"error": EgressError.__name__, "message": f"the daemon failed at this: {error!r}"}


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            return await reader.readline()
    except (TimeoutError, ValueError, ConnectionError):
        raise InvalidInput(
            f"a request is one line of up to {MESSAGE_LIMIT >> 20} MiB, sent at once"
        ) from None
