"""Serves the socket that the CNI plugin calls. cni/plugin.c describes the protocol."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations.kubernetes import sandboxes
from ebpf_egress.integrations.kubernetes.sandboxes import SandboxRequest
from ebpf_egress.ipc.fd_store import peer_of

PROTOCOL = "1"
ANNOTATIONS = "io.kubernetes.cri.pod-annotations"
MAX_REQUEST = 3 << 20
BACKLOG = 256
READ_SECONDS = 10
BAD_CONFIG, TRY_AGAIN_LATER = 7, 11

log = logging.getLogger(__name__)


class CniRequest(NamedTuple):
    command: str
    sandbox: SandboxRequest


def parse(data: bytes, pid: int) -> CniRequest:
    try:
        protocol, command, container, arguments, config, _ = data.decode().split("\0")
        if protocol != PROTOCOL:
            raise ValueError(f"it is of version {protocol}, and this agent speaks {PROTOCOL}")
        named = {key: value for key, _, value in (pair.partition("=") for pair in arguments.split(";"))}
        pod = named["K8S_POD_NAMESPACE"], named["K8S_POD_NAME"], named["K8S_POD_UID"]
        network = json.loads(config)
        annotations = network.get("runtimeConfig", {}).get(ANNOTATIONS)
        return CniRequest(command, SandboxRequest(*pod, pid, container, annotations))
    except KeyError as missing:
        raise InvalidInput(f"the container runtime did not pass {missing} in CNI_ARGS") from None
    except (ValueError, AttributeError) as error:
        raise InvalidInput(f"cannot read the CNI plugin's request: {error}") from None


def listen(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen(BACKLOG)
    return listener


def answer_next(listener: socket.socket, handle: Callable[[CniRequest], None]) -> None:
    with listener.accept()[0] as connection, connection.makefile("rb") as stream:
        connection.settimeout(READ_SECONDS)
        try:
            handle(parse(stream.read(MAX_REQUEST), peer_of(connection)[0]))
            reply = "ok"
        except (EgressError, OSError) as error:
            message = sandboxes.refusal(error)
            log.warning("refused a pod: %s", message)
            code = BAD_CONFIG if isinstance(error, InvalidInput) else TRY_AGAIN_LATER
            reply = json.dumps({"code": code, "msg": message})
        connection.sendall(reply.encode())
