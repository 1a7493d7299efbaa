"""Collects what is found in a project, and keeps secrets out of it."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ebpf_egress.policy.presets.preset import url
from ebpf_egress.policy.presets.registries import beside_index

MAX_FILE_BYTES = 64 << 20
MAX_PLACES = 8
COMMAND_SECONDS = 20
# Some registries put a token in the path. No name of a repository is this long with no separator.
_TOKEN = re.compile(r"(?=.*[0-9]|.*[a-z][A-Z].*[a-z][A-Z]).*[A-Za-z0-9]{12}.*|.*[$%{].*|.{32,}")


@dataclass
class Finding:
    """A preset that the project needs, its arguments, and the settings that they came from."""

    preset: str
    arguments: dict[str, list[str]]
    sources: list[str]
    comments: list[str] = field(default_factory=list)


@dataclass
class Survey:
    folder: Path
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def has(self, *patterns: str) -> bool:
        return any(next(self.folder.glob(pattern), None) for pattern in patterns)

    def text(self, path: Path) -> str:
        """Return a file's text, or nothing if it is absent. A relative path is in the project."""
        path = self.folder / path.expanduser()
        try:
            if not path.is_file():
                return ""
            if path.stat().st_size <= MAX_FILE_BYTES:
                return path.read_text(encoding="utf-8-sig")
            cause = f"it is over {MAX_FILE_BYTES >> 20} MiB"
        except (OSError, UnicodeError) as error:
            cause = error.strerror or "" if isinstance(error, OSError) else "it is not UTF-8 text"
        self.unreadable(path, cause)
        return ""

    def unreadable(self, path: Path, cause: str) -> None:
        """A parser's own message is no `cause`, since it may quote a line that holds a secret."""
        self.notes.append(f"{self.name(path)} was skipped: {cause}")

    def name(self, path: Path) -> str:
        """Name a file in a way that is the same on every developer's machine."""
        path = self.folder / path.expanduser()
        if path.is_relative_to(self.folder):
            return str(path.relative_to(self.folder))
        return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)

    def registry(
        self, preset: str, address: str, source: str, needs_credential: bool = False
    ) -> Finding | None:
        """Note that the project uses a registry. Finding it again only adds to its sources."""
        if address.startswith(("file:", "/", ".")):
            return None
        if (clean := without_secrets(address)) is None:
            self.notes.append(f"{source} names a registry for {preset} that is not a plain web address")
            return None
        same = (
            each
            for each in self.findings
            if (each.preset, each.arguments.get("registry")) == (preset, [clean])
        )
        if (finding := next(same, None)) is None:
            if sum(each.preset == preset for each in self.findings) >= MAX_PLACES:
                self.notes.append(f"only the first {MAX_PLACES} registries for {preset} are listed")
                return None
            self.findings.append(finding := Finding(preset, {"registry": [clean]}, []))
        finding.sources = list(dict.fromkeys([*finding.sources, source]))
        comments = []
        if needs_credential or urlsplit(address).username:
            comments.append(
                "It takes a login: add `credential: NAME` for a secret of the node, or `credential: own`."
            )
        if "*" in clean:
            comments.append("The * stands for a part of the address that may be a secret.")
        finding.comments = list(dict.fromkeys([*finding.comments, *comments]))
        return finding

    def downloads(self, registries: list[Finding], addresses: Iterable[str], source: str) -> None:
        """Give the first registry, as `files`, the hosts of a lock file that no registry's rules cover."""
        covered = tuple(f"{place}/" for finding in registries for place in _download_places(finding))
        folders = [*filter(None, map(without_secrets, {each.rpartition("/")[0] for each in addresses}))]
        origins = {"/".join(each.split("/")[:3]) for each in folders if not f"{each}/".startswith(covered)}
        if origins:
            first = registries[0]
            own = first.arguments.get("files", [])
            if first.preset == "pypi" and not own:  # Naming `files` takes away the place beside the index.
                beside = _download_places(first)[0]
                own = [beside] * any(f"{each}/".startswith(f"{beside}/") for each in folders)
            first.arguments["files"] = [*own, *sorted(origins)[:MAX_PLACES]]
            first.sources = list(dict.fromkeys([*first.sources, source]))
            if len(origins) > MAX_PLACES:
                self.notes.append(f"{source} downloads from over {MAX_PLACES} hosts; only those are listed")


def _download_places(finding: Finding) -> list[str]:
    [registry] = finding.arguments["registry"]
    files = finding.arguments.get("files", [])
    return [beside_index(registry) if finding.preset == "pypi" and not files else registry, *files]


def without_secrets(address: str) -> str | None:
    """Return a web address with no user, password or query, and with `*` for what may be a token."""
    try:
        parts = urlsplit(address.strip())
        path = ["*" if _TOKEN.fullmatch(segment) else segment for segment in parts.path.split("/")]
        # A "/", "?" or "#" in a password moves the rest of it, and the host, out of the authority.
        is_split = (
            re.search(r"[^/]@", f"{parts.path}?{parts.query}#{parts.fragment}") and "@" not in parts.netloc
        )
        if parts.scheme not in ("http", "https") or is_split:
            return None
        return url(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{'/'.join(path)}")
    except ValueError:
        return None


def ask_client(*command: str) -> str:
    """Return what a package client prints about its own settings, or nothing if it is not installed.

    It runs outside the project, whose files could otherwise make it run the project's code.
    """
    try:
        done = subprocess.run(
            command,
            cwd=os.sep,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()
