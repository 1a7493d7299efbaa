"""Reads the node's settings file."""

import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ebpf_egress.config import document, paths, scalars
from ebpf_egress.config.credential_sources import CredentialSource, read_credential_sources
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.files import read_sources
from ebpf_egress.config.proxy import PROXY_KEYS, read_proxy
from ebpf_egress.config.servers import parse_server
from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, refusal
from ebpf_egress.config.targets import ApproverSetting, NotifySetting, read_approver, read_notify, web_url
from ebpf_egress.model.proxy import UpstreamProxy

REQUIREMENTS = ("justification", "approved_by", "expires_at", "identity")


@dataclass(frozen=True)
class ExportSetting:
    """The audit log is copied to the OTLP collector at this URL."""

    otlp: str
    headers_file: str | None = None


@dataclass(frozen=True)
class Settings:
    file: str | None = None
    state_dir_link: str | None = None  # See paths.state_dir_link.
    state_dir: str = paths.DEFAULT_STATE_DIR
    cgroup_parent: str | None = None  # The default is ebpf-egress, under the cgroup2 mount.
    upstream_dns: tuple[str, ...] = ()
    upstream_ca: str | None = None
    proxy: UpstreamProxy | None = None
    contracts_dir: str = "/etc/ebpf-egress/contracts"
    credentials_dir: str = "/etc/ebpf-egress/credentials"
    credentials: tuple[CredentialSource, ...] = ()
    notify: tuple[NotifySetting, ...] = ()
    approver: ApproverSetting | None = None
    require: tuple[str, ...] = ()
    deny: tuple[tuple[str, Place], ...] = ()  # The daemon parses these as a contract's.
    control_group: str | None = None
    metrics: str | None = None
    node_name: str = field(
        default_factory=lambda: os.environ.get("EBPF_EGRESS_NODE_NAME") or socket.gethostname()
    )
    retention: float | None = 400 * 86400
    log_max_size: int | None = None
    export: tuple[ExportSetting, ...] = ()
    audit_stdout: bool = False
    broker_workers: int = min(os.cpu_count() or 1, 4)
    splice_tunnels: bool = False
    grant_quota: int = 8192
    event_buffer: int | None = None
    small_tables: bool = False
    programs: str | None = None

    @property
    def audit_dir(self) -> str:
        return os.path.join(self.state_dir, "audit")

    @property
    def in_flight_dir(self) -> str:
        return os.path.join(self.state_dir, "in-flight")

    @property
    def ca_dir(self) -> str:
        return os.path.join(self.state_dir, "ca")


def load(path: str | None = None) -> Settings:
    file = paths.config_file(path)
    if file is None:
        return Settings()
    if os.path.isdir(file):
        raise refusal("this is a folder; name the settings file itself", file)
    problems: list[Problem] = []
    state_dir_link = paths.state_dir_link(file) if os.path.exists(file) else None
    documents = document.parse_all(Source(*read_sources(file)[0]), problems)
    if len(documents) > 1:
        raise refusal("a second document starts here; keep one", file, documents[1].line)
    values = _read(file, documents[0], problems) if documents else {}
    if problems:
        raise PolicyError(problems)
    return Settings(file, state_dir_link, **values)


def _read(file: str, node: document.YamlNode, problems: list[Problem]) -> dict[str, Any]:
    def path(text: str) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(os.path.realpath(file)), _no_tilde(text)))

    single: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(
            ("state_dir", "cgroup_parent", "upstream_ca", "contracts_dir", "credentials_dir"), path
        ),
        "programs": path,
        "control_group": str,
        "metrics": _listening_address,
        "node_name": scalars.prose,
        "retention": scalars.limit(scalars.duration),
        "log_max_size": scalars.limit(_log_size),
        "audit_stdout": _switch,
        "splice_tunnels": _switch,
        "small_tables": _switch,
        "broker_workers": _count_up_to(64),
        "grant_quota": _count_up_to(1 << 18),
        "event_buffer": _ring_size,
    }
    fields = Fields(
        file,
        problems,
        node,
        [
            "version",
            *single,
            *PROXY_KEYS,
            "export",
            "upstream_dns",
            "require",
            "deny",
            "notify",
            "approver",
            "credentials",
        ],
    )
    fields.get("version", scalars.version)
    return {key: fields.get(key, parse) for key, parse in single.items() if key in fields} | {
        "proxy": read_proxy(fields, path, _switch),
        "upstream_dns": fields.each("upstream_dns", _dns_server),
        "export": tuple(
            _export(fields.within(n, ("otlp", "headers_file"), "export"), path)
            for n in fields.items("export")
        ),
        "deny": tuple((fields.read("deny", n, str) or "", Place(file, n.line)) for n in fields.items("deny")),
        "require": fields.each("require", scalars.one_of(REQUIREMENTS), may_be_empty=True),
        "notify": read_notify(fields, path),
        "approver": read_approver(fields, path),
        "credentials": read_credential_sources(fields, path),
    }


def _export(fields: Fields, path: Callable[[str], str]) -> ExportSetting:
    if "otlp" not in fields:
        fields.complain("give the collector as otlp: URL")
    return ExportSetting(fields.get("otlp", web_url) or "", fields.get("headers_file", path))


def _log_size(text: str) -> int:
    if (size := scalars.size(text)) < 1 << 20:
        raise ValueError("write a size of at least 1MiB, such as 20GiB")
    return size


def _no_tilde(text: str) -> str:
    if text.startswith("~"):
        raise ValueError("~ would mean a different folder to each caller; write the whole path")
    return text


def _dns_server(text: str) -> str:
    parse_server(text)
    return text


def _listening_address(text: str) -> str:
    if not (match := re.fullmatch(r"\S*:([0-9]{1,5})", text)) or not 0 < int(match[1]) < 65536:
        raise ValueError("write an address and port, such as 127.0.0.1:9464")
    return text


def _switch(text: str) -> bool:
    return scalars.one_of(("true", "false", "yes", "no", "on", "off"))(text) in ("true", "yes", "on")


def _count_up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            raise ValueError(f"write a whole number from 1 to {most}")
        return int(text)

    return parse


def _ring_size(text: str) -> int:
    size = scalars.size(text)
    if size & (size - 1) or not os.sysconf("SC_PAGE_SIZE") <= size <= 1 << 30:
        raise ValueError("write a power of two from one page to 1GiB, such as 8MiB")
    return size
