"""Serves the control socket: decides who may call, and turns each request into a typed call."""

import asyncio
import contextlib
import json
import logging
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, get_args

import msgspec
import orjson

from ebpf_egress import errors
from ebpf_egress.client.transport import MESSAGE_LIMIT, VERSION
from ebpf_egress.config import paths
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.ipc.fd_store import peer_of
from ebpf_egress.model.control import AnyCall, WaitCall
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.node.health.reserve import KEPT_FOR_FILES, DescriptorReserve, ReserveServer

REQUEST_SECONDS = 10
WAIT_AGAIN_SECONDS = 0.1
MOST_CALLERS = 8192  # Each `wait` counts as one for as long as it waits.
TEXT_LIMIT = 256
_KINDS = (errors.UnknownRun, InvalidInput, errors.CannotEnforce, EgressError)
_CALLS: dict[str, type[AnyCall]] = {call.__struct_config__.tag: call for call in get_args(AnyCall)}
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LIMIT_FLAGS = {dimension.flag for dimension in DIMENSIONS.values()}

# For each path that a caller has read, this holds the name and contents of each file found there.
SentFiles = Mapping[str, list[tuple[str, bytes]]]

logger = logging.getLogger(__name__)


class NeedFile(Exception):
    """The caller has not sent this file yet, and is asked to repeat the call with it."""


@dataclass(frozen=True)
class Caller:
    """The kernel gives `pid` and `uid`. The caller itself sends `files` and `call_id`."""

    pid: int
    uid: int
    files: SentFiles = field(default_factory=dict)
    call_id: str | None = None  # Every attempt of one call has the same id. Older commands send none.
    unreadable: Mapping[str, str] = field(default_factory=dict)  # This says why a path could not be read.

    def read(self, path: str) -> list[tuple[str, bytes]]:
        """Give what the caller read at `path`. The daemon never reads its own disk for a caller."""
        if path in self.unreadable:
            raise InvalidInput(self.unreadable[path])
        if path not in self.files:
            raise NeedFile(path)
        return self.files[path]

    @property
    def size(self) -> int:
        """Count the bytes of all the files that the caller sent."""
        return sum(len(data) for files in self.files.values() for _, data in files)

    @cached_property
    def sudo_uid(self) -> int | None:
        """Give the user who called sudo, as the environment of a caller with uid 0 states it."""
        if self.uid != 0:
            return None
        try:
            with open(f"/proc/{self.pid}/environ", "rb") as file:
                variables = file.read().split(b"\0")
            return next((int(v.partition(b"=")[2]) for v in variables if v.startswith(b"SUDO_UID=")), None)
        except (OSError, ValueError):
            return None


class ControlRequest(NamedTuple):
    call: AnyCall
    files: SentFiles
    call_id: str | None
    unreadable: Mapping[str, str]


def parse_request(line: bytes) -> ControlRequest:
    """Read one line of the control protocol. Anything but a well-formed call raises InvalidInput."""
    try:
        request = json.loads(line)  # Unlike msgspec's parser, this takes a file name that is not UTF-8.
        orjson.dumps(request["args"])  # This refuses what the log cannot hold: lone surrogates, deep nesting.
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InvalidInput("the request is not a JSON object with `args` of well-formed text") from None
    if request.get("v") != VERSION:
        raise InvalidInput(
            f"this daemon speaks version {VERSION} of the control protocol; restart or upgrade it"
        )
    name, args, call_id = request.get("op"), request["args"], request.get("call_id")
    if not (isinstance(name, str) and name in _CALLS and isinstance(args, dict)):
        raise InvalidInput("the request names no operation that this daemon has")
    if call_id is not None and not (isinstance(call_id, str) and _CALL_ID.fullmatch(call_id)):
        raise InvalidInput("the request's call_id is not 1 to 64 letters, digits, hyphens and underscores")
    unreadable = request.get("unreadable", {})
    if not (isinstance(unreadable, dict) and all(isinstance(cause, str) for cause in unreadable.values())):
        raise InvalidInput("the request's unreadable files are not paths and causes")
    return ControlRequest(_call(name, args), _files(request.get("files", {})), call_id, unreadable)


def _call(name: str, args: dict[str, object]) -> AnyCall:
    def refusal(key: str) -> InvalidInput:
        return InvalidInput(f'{name}: the argument "{key[:64]}" is unknown, missing or of the wrong type')

    for key, value in args.items():
        if any(isinstance(item, str) and "\0" in item for item in _items(value)):
            raise refusal(key)
    authorization = args.get("authorization")
    for flags in (args.get("flags"), isinstance(authorization, dict) and authorization.get("budget")):
        if isinstance(flags, dict):
            flags.update({key: _flag(key, value) for key, value in flags.items() if value is not None})
    try:
        return msgspec.convert(args, _CALLS[name])
    except msgspec.ValidationError as error:
        named = re.search(r"(?:at `\$\.|field `)([^`\[]*)", str(error))
        raise refusal(named[1] if named else "args") from None


def _flag(key: str, value: object) -> object:
    """Give a flag's value the type that PolicyFlags states.

    `ebpf_egress.client` passes on whatever it is given, such as one string for a list or a number for a
    name. A value that makes no sense becomes text, so that the flag's own parser says what to write.
    """
    if key in ("contracts", "presets", "allow", "reach", "credentials"):
        return [str(item) for item in _items(value)]
    if key in ("observe", "fail_on_deny"):
        return bool(value)
    if key in ("id", "task", "on_terminal") and not isinstance(value, str):
        raise InvalidInput(f"--{key.replace('_', '-')} takes 1 to {TEXT_LIMIT} characters")
    if key == "spec":
        return str(value) if value else None
    if not (items := _items(value)):
        return None
    if key in _LIMIT_FLAGS:
        return items[-1] if type(items[-1]) in (int, float) else str(items[-1])
    return str(items[0])


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _files(sent: object) -> SentFiles:
    """Decode the files, whose bytes travel as Latin-1. Names are escaped to UTF-8, which the log needs."""
    try:
        return {
            path: [
                (name.encode(errors="backslashreplace").decode(), data.encode("latin-1"))
                for name, data in files
            ]
            for path, files in msgspec.convert(sent, dict[str, list[tuple[str, str]]]).items()
        }
    except (msgspec.ValidationError, ValueError):
        raise InvalidInput("the request's files are not a list of names and contents") from None


class ControlServer:
    """`perform` carries out a call. `inside_run` says whether a process is in a sandbox, and so refused."""

    def __init__(
        self,
        perform: Callable[[Caller, AnyCall], Awaitable[object]],
        inside_run: Callable[[int], bool],
        reserve: DescriptorReserve,
    ) -> None:
        self.callers = 0
        self._perform, self._inside_run, self._reserve = perform, inside_run, reserve

    async def open(self, state_dir: str, group: int | None) -> None:
        """Start listening. The socket's mode says who may call, so it gets its name only after its mode."""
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
            listener.listen(1024)
            self._server = ReserveServer(listener, self._serve, self._reserve, KEPT_FOR_FILES, MESSAGE_LIMIT)
            os.rename(staged, self._path)
        finally:
            os.close(folder)

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        self._server.close()

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, reserved: bool
    ) -> None:
        self.callers += 1
        try:
            answer = await self._answer(reader, writer, reserved)
            async with asyncio.timeout(REQUEST_SECONDS):
                writer.write(json.dumps(answer).encode() + b"\n")
                writer.close()
                await writer.wait_closed()
        except (OSError, RuntimeError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self.callers -= 1

    async def _answer(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, reserved: bool
    ) -> dict[str, object]:
        pid, uid = peer_of(writer.get_extra_info("socket"))
        try:
            with self._reserve.lent():
                if self._inside_run(pid):
                    raise EgressError("the daemon takes no orders from inside a sandbox")
            if self.callers > MOST_CALLERS:
                raise EgressError(f"the daemon has {MOST_CALLERS} callers, which is the limit")
            call, files, call_id, unreadable = parse_request(await _read_line(reader))
            if reserved and isinstance(call, WaitCall):
                # It may not keep a descriptor of the reserve. A `wait` that gets no answer calls again.
                await asyncio.sleep(WAIT_AGAIN_SECONDS)
                writer.transport.abort()
                return {}
            work = asyncio.ensure_future(self._perform(Caller(pid, uid, files, call_id, unreadable), call))
            if isinstance(call, WaitCall):  # The other calls are short, and must not be left half done.
                hung_up = asyncio.ensure_future(reader.read(1))
                hung_up.add_done_callback(lambda done: (done.cancelled() or done.exception(), work.cancel()))
                work.add_done_callback(lambda _: hung_up.cancel())
            return {"result": await work}
        except NeedFile as need:
            return {"need": need.args[0]}
        except EgressError as error:
            return {"error": next(k for k in _KINDS if isinstance(error, k)).__name__, "message": str(error)}
        except OSError as error:  # The node lacks something, such as descriptors.
            return {"error": EgressError.__name__, "message": f"the daemon cannot do this now: {error}"}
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
