"""Warns of rules that load, but will not let their client work. Each warning gives the fix."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from ebpf_egress.policy import paths
from ebpf_egress.policy.capabilities import DOWNLOAD, READ
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.matchers.secrets import holds_secret
from ebpf_egress.policy.rules import Rule

_FORGES = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org")
_IGNORE_CASE = (*_FORGES, "api.github.com", "raw.githubusercontent.com", "codeload.github.com")
_FORGE_LABEL = re.compile(r"(git|gitea|gitlab|github|forgejo)\.")
_PACKAGES = re.compile(
    r"(^|[./-])(pypi|pythonhosted|npm|npmjs|yarnpkg|crates|maven|registry|packages|files|simple)([./-]|$)"
)
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|<[^<>]*>|^\$[A-Za-z_]*[A-Z_]{2}\w*$|^:[A-Za-z_]+$")
_NOT_WEB_PORTS = {
    21: "FTP",
    22: "SSH",
    25: "SMTP",
    587: "SMTP",
    1433: "SQL Server",
    3306: "MySQL",
    5432: "PostgreSQL",
    9418: "the git protocol",
}


def traps(rule: Rule) -> Iterator[str]:
    if rule.credential and any(holds_secret(name.encode(), ()) for name in rule.credential.names):
        yield "its credential's name looks like a secret; revoke that, and name a file in credentials_dir"
    for to in rule.destinations:
        if to.is_web and to.port in _NOT_WEB_PORTS:
            service, raw = _NOT_WEB_PORTS[to.port], Destination("tcp", to.host, to.port)
            yield f"port {to.port} is for {service}, but {to} allows only {to.scheme}; write {raw}"
        if placeholder := next(filter(_PLACEHOLDER.search, map(unquote, to.path or ())), None):
            yield f'nothing fills in {placeholder}, so it matches only itself; write the real name, or "*"'
        elif not rule.opaque:
            yield from _of_repository(rule, to)
            yield from _of_downloads(rule, to)


def _of_repository(rule: Rule, to: Destination) -> Iterator[str]:
    path = to.path or ()
    is_forge = to.host in _FORGES or bool(_FORGE_LABEL.match(to.host))
    is_repository = (is_forge and len(path) == 2 and path[0] != "api") or paths.spell(path).endswith(".git")
    if is_repository and not rule.operations and not to.exact and READ in rule.capabilities:
        yield f"git also needs POST, LFS, and {to} with or without .git; for a repository, write git: fetch"
    has_capitals = path != paths.folded(path)
    names_a_repository = to.host in _IGNORE_CASE and len(set(path) - {"*"}) >= 2
    if not to.ignore_case and (names_a_repository or (is_forge and has_capitals)):
        yield f"{to.host} ignores the letter case of names, but this rule does not; add ignore_case: true"


def _of_downloads(rule: Rule, to: Destination) -> Iterator[str]:
    if (
        rule.capabilities == {READ}
        and not rule.operations
        and _PACKAGES.search(to.host + paths.spell(to.path or ()))
    ):
        yield f"a package from {to.host} is a file, which {READ} alone refuses; add {DOWNLOAD}"
