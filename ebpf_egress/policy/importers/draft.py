"""A contract being put together from another tool's allowlist."""

import re
from collections.abc import Iterable
from typing import TypedDict, Unpack

import yaml

from ebpf_egress.config import scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import Place, PolicyError, Problem, quoted, refusal
from ebpf_egress.policy import names
from ebpf_egress.policy.capabilities import given_by
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.load.rule import METHODS

WEB_PORTS = ("443", "80")
ALL_METHODS = METHODS[:7]


class _Permissions(TypedDict, total=False):
    """The keys of an imported rule that say what it permits."""

    methods: list[str]
    exact: bool
    graphql: list[str]
    credential: str
    justification: str
    capabilities: list[str]


class _DraftRule(_Permissions):
    id: str
    destination: list[str]


class Draft:
    def __init__(self, file: str, name: str) -> None:
        self.file, self.name = file, name
        self._rules: dict[str, _DraftRule] = {}
        self.denied: dict[str, None] = {}
        self._notes: dict[str, Problem] = {}
        self._ids: dict[str, int] = {}
        self._refusals: list[Problem] = []

    @property
    def notes(self) -> list[Problem]:
        return sorted(self._notes.values())

    def note(self, line: int, message: str) -> None:
        self._notes.setdefault(message, Problem(Place(self.file, line), message))

    def refuse(self, line: int, message: str) -> None:
        """Make this allowlist an error to write out. The file's others can still be chosen."""
        self._refusals.append(Problem(Place(self.file, line), message))

    def require_rules(self) -> None:
        if not self._rules:
            self._refusals += self.notes
            self.refuse(0, "nothing in this allowlist can be carried over")

    def allow_requests(self, line: int, url: str, **permissions: Unpack[_Permissions]) -> None:
        """The source passed on the client's own credentials, so the rule does too."""
        origin = self.name or re.split(r"[/\\]", self.file)[-1]
        permissions |= {"credential": "own", "justification": f"imported from {origin}"}
        self.allow_url(line, url, **permissions)

    def allow(self, line: int, host: str, ports: Iterable[str], protocol: str = "tcp") -> None:
        """Ports 443 and 80 become https and http, which also check the name. The rest stay opaque."""
        for port in ports:
            is_web = protocol == "tcp" and port in WEB_PORTS and not names.is_address(host)
            scheme = {"443": "https", "80": "http"}[port] if is_web else protocol
            self.allow_url(line, f"{scheme}://{bracketed(host)}:{port}")

    def allow_url(self, line: int, url: str, **permissions: Unpack[_Permissions]) -> None:
        try:
            destination = parse_destination(url)
        except ValueError as error:
            self.note(line, f"left out {quoted(url)}: {error}")
            return
        if destination.host == names.ANY_HOST and not permissions:
            if destination.path is not None:
                self.note(line, f"left out {quoted(url)}: a rule for any host must state its capabilities")
                return
            permissions = {"capabilities": ["tunnel"]}
        elif destination.host == names.ANY_HOST and "methods" in permissions:
            permissions["capabilities"] = sorted(given_by(permissions["methods"]))
        key = f"{destination.host} {destination.path is None} {permissions}"
        if key not in self._rules:
            self._rules[key] = {"id": self._new_id(destination), "destination": [], **permissions}
        rule = self._rules[key]
        if str(destination) not in rule["destination"]:
            rule["destination"].append(str(destination))

    def deny(self, line: int, host: str) -> None:
        try:
            self.denied[names.normal_pattern(host)] = None
        except ValueError as error:
            # Leaving out a denial would widen the contract.
            raise refusal(
                f"cannot carry over the denial of {quoted(host)}: {error}", self.file, line
            ) from None

    def as_yaml(self, agent: str) -> str:
        if self._refusals:
            raise PolicyError(self._refusals)
        rules = [
            {**rule, "destination": rule["destination"][0]} if len(rule["destination"]) == 1 else rule
            for rule in self._rules.values()
        ]
        contract = {"version": 1, "agent": agent, "rules": rules}
        contract |= {"deny": list(self.denied)} if self.denied else {}
        header = "".join(f"# {note}\n" for note in self.notes)
        return header + yaml.safe_dump(contract, sort_keys=False)

    def _new_id(self, destination: Destination) -> str:
        stem = scalars.as_slug(re.sub(r"\*+", "any", destination.host).replace("_", "-"), "rule")
        self._ids[stem] = self._ids.get(stem, 0) + 1
        return stem if self._ids[stem] == 1 else f"{stem}_{self._ids[stem]}"


def bracketed(host: str) -> str:
    base, slash, length = host.partition("/")
    return f"[{base}]{slash}{length}" if ":" in base and "[" not in base else host


def split_port(entry: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(\[.*\](?:/[0-9]+)?|[^:]*):([^:]*)", entry)
    return (match[1], match[2]) if match else (entry, None)


def any_depth(host: str) -> str:
    """Translate a pattern from a tool in which `*.a.test` matches at any depth."""
    return "*" + host if host.startswith("*.") or host == "*" else host


def mapping(node: YamlNode | None) -> dict[str, YamlNode]:
    return node.value if node and isinstance(node.value, dict) else {}


def items(node: YamlNode | None) -> list[YamlNode]:
    if node is None or node.is_null:
        return []
    return node.value if isinstance(node.value, list) else [node]


def text(node: YamlNode | None) -> str:
    return node.value.strip() if node and isinstance(node.value, str) and not node.is_null else ""
