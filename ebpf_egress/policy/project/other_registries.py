"""Finds the registries of a JavaScript, Rust, Go or Java project, and of the clients that are asked for."""

import re
from os import environ
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

from ebpf_egress.policy.project.settings_files import json_file, strings_under, table, toml
from ebpf_egress.policy.project.survey import Survey, ask_client

_NPM_REGISTRY = re.compile(r"""^\s*(@[\w.-]+:)?registry\s*=\s*["']?([^\s"']+)""", re.MULTILINE)
_NPM_LOGIN = re.compile(r"^\s*//([^/\s]+)\S*:(?:_authToken|_auth|_password)\s*=", re.MULTILINE)


def survey_npm(survey: Survey) -> None:
    if not survey.has("package.json"):
        return
    found: dict[str, tuple[str, str]] = {}  # The main registry has the empty scope.
    logins: set[str] = set()
    for path in (Path(environ.get("NPM_CONFIG_USERCONFIG", "~/.npmrc")), Path(".npmrc")):
        text = survey.text(path)
        found |= {scope: (address, survey.name(path)) for scope, address in _NPM_REGISTRY.findall(text)}
        logins.update(_NPM_LOGIN.findall(text))
    if address := environ.get("npm_config_registry") or environ.get("NPM_CONFIG_REGISTRY"):  # noqa: SIM112
        found[""] = address, "NPM_CONFIG_REGISTRY"
    if "" not in found and (address := ask_client("npm", "config", "get", "registry")):
        found[""] = address, "npm's settings"
    findings = [
        finding
        for _, (address, source) in sorted(found.items())
        if (
            finding := survey.registry(
                "npm", address, source, any(f"//{host}/" in f"{address}/" for host in logins)
            )
        )
    ]
    if not findings:
        survey.notes.append("no npm registry was found; give --preset npm,registry=URL")
        return
    for name in ("package-lock.json", "npm-shrinkwrap.json"):
        survey.downloads(findings, strings_under(json_file(survey, Path(name)), "resolved"), name)
    for name in ("yarn.lock", "pnpm-lock.yaml"):
        locked = re.findall(
            r"""(?:resolved|tarball:) +["']?(https?://[^\s"'#,}]+)""", survey.text(Path(name))
        )
        survey.downloads(findings, locked, name)


def survey_crates(survey: Survey) -> None:
    if not survey.has("Cargo.toml"):
        return
    indexes = [(each, "Cargo.lock") for each in strings_under(toml(survey, Path("Cargo.lock")), "source")]
    for path in (Path(".cargo/config.toml"), Path(environ.get("CARGO_HOME", "~/.cargo"), "config.toml")):
        settings = toml(survey, path)
        named = [*strings_under(table(settings, "source"), "registry"), *strings_under(settings, "index")]
        indexes += ((each, survey.name(path)) for each in named)
    sparse = [
        (each.removeprefix("sparse+"), source) for each, source in indexes if each.startswith("sparse+")
    ]
    for address, source in dict.fromkeys(sparse):
        if finding := survey.registry("crates", address, source):
            finding.comments = ["If the `dl` of the index's config.json is elsewhere, add it as `files`."]
    if not sparse:
        survey.notes.append(
            "no sparse index of crates is named; give --preset crates,registry=URL,files=HOST"
        )


def survey_go(survey: Survey) -> None:
    if not survey.has("go.mod"):
        return
    proxies, _, checksums = ask_client("go", "env", "GOPROXY", "GOSUMDB").partition("\n")
    addresses = [each for each in re.split("[,|]", proxies or environ.get("GOPROXY", "")) if "://" in each]
    findings = [finding for address in addresses if (finding := survey.registry("go", address, "GOPROXY"))]
    if not findings:
        survey.notes.append("no Go module proxy was found; give --preset go,registry=URL")
    elif checksums not in ("", "off"):
        # GOSUMDB is a name, perhaps with "+" and a key, and perhaps followed by a URL.
        name, _, address = checksums.partition(" ")
        findings[0].arguments["checksums"] = [urlsplit(address).hostname or name.partition("+")[0]]


def survey_maven(survey: Survey) -> None:
    if not survey.has("pom.xml"):
        return
    known = len(survey.findings)
    for path, parents in ((Path("~/.m2/settings.xml"), "mirrors"), (Path("pom.xml"), "pluginRepositories")):
        try:
            root = ElementTree.fromstring(survey.text(path) or "<none/>")
        except ElementTree.ParseError as error:
            survey.unreadable(path, f"it is not valid XML at line {error.position[0]}")
            continue
        for parent in (parents, "repositories"):
            for address in root.iterfind(f".//{{*}}{parent}/*/{{*}}url"):
                survey.registry("maven", address.text or "", survey.name(path))
    if len(survey.findings) == known:
        survey.notes.append("no Maven repository is named; give --preset maven,registry=URL")


def survey_apt(survey: Survey) -> None:
    lists = [Path("/etc/apt/sources.list"), *sorted(Path("/etc/apt/sources.list.d").glob("*.[ls][io][su]*"))]
    for path in lists:
        for line in re.findall(r"^\s*(?:deb(?:-src)?\s|URIs:).*", survey.text(path), re.MULTILINE):
            for address in re.findall(r"\bhttps?://\S+", line.partition(" #")[0]):
                survey.registry("apt", address, survey.name(path))


def survey_huggingface(survey: Survey) -> None:
    setting = "from huggingface_hub.constants import ENDPOINT; print(ENDPOINT)"
    if address := environ.get("HF_ENDPOINT") or ask_client("python3", "-I", "-c", setting):
        survey.registry("huggingface", address, "the settings of huggingface_hub")
