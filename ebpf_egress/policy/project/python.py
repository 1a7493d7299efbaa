"""Finds the indexes that a Python project installs from."""

import ast
import re
from collections.abc import Iterator
from os import environ
from pathlib import Path

from ebpf_egress.policy.project.settings_files import strings_under, table, toml
from ebpf_egress.policy.project.survey import Survey, ask_client, without_secrets

_MARKERS = ("pyproject.toml", "requirements*.txt", "requirements/*.txt", "setup.py", "Pipfile")
_OPTION = re.compile(r"^\s*(-i|--index-url|--extra-index-url)[\s=]+(\S+)", re.MULTILINE)
_LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock", "pdm.lock")
# pip knows its own default index, and the host of that index's files.
_PIP_DEFAULTS = "from pip._internal.models.index import PyPI as p; print(p.simple_url, p.file_storage_domain)"


def survey_python(survey: Survey) -> None:
    if not survey.has(*_MARKERS, *_LOCK_FILES):
        return
    found = [*_project_indexes(survey), *_client_indexes(survey)]
    default, _, default_files = ask_client("python3", "-I", "-c", _PIP_DEFAULTS).partition(" ")
    if not any(is_main for _, _, is_main in found):
        if default:
            found.insert(0, (default, "pip's default", True))
        else:
            survey.notes.append("no Python index was found; give --preset pypi,registry=URL,files=HOST")
    findings = [each for address, source, _ in found if (each := survey.registry("pypi", address, source))]
    for finding in findings:
        if finding.arguments["registry"] == [without_secrets(default)]:
            finding.arguments["files"] = [f"https://{default_files}"]
    for name in _LOCK_FILES if findings else ():
        locked = strings_under(toml(survey, Path(name)), "url")
        survey.downloads(
            findings, (each for each in locked if each.endswith((".whl", ".tar.gz", ".zip"))), name
        )


def _project_indexes(survey: Survey) -> Iterator[tuple[str, str, bool]]:
    """Yield each index, where it is named, and whether it takes the place of the default."""
    for path in sorted([*survey.folder.glob("requirements*.txt"), *survey.folder.glob("requirements/*.txt")]):
        for option, address in _OPTION.findall(survey.text(path)):
            yield address.strip("\"'"), survey.name(path), option != "--extra-index-url"
    tools = table(toml(survey, Path("pyproject.toml")), "tool")
    yield from _uv_indexes(table(tools, "uv"), "pyproject.toml")
    yield from _uv_indexes(toml(survey, Path("uv.toml")), "uv.toml")
    for tool in ("poetry", "pdm"):
        for address in strings_under(table(tools, tool).get("source"), "url"):
            yield address, "pyproject.toml", False
    for address in strings_under(toml(survey, Path("Pipfile")).get("source"), "url"):
        yield address, "Pipfile", True
    for name, key in (("uv.lock", "registry"), ("pylock.toml", "index")):
        for address in dict.fromkeys(strings_under(toml(survey, Path(name)), key)):
            yield address, name, True


def _client_indexes(survey: Survey) -> Iterator[tuple[str, str, bool]]:
    # This lists every file's settings and the variables, from the lowest precedence to the highest.
    listed = ask_client("python3", "-I", "-m", "pip", "config", "list")
    settings = {
        (section, key): ast.literal_eval(value)
        for section, key, value in re.findall(r"^(\S+)\.((?:extra-)?index-url)=('.*')$", listed, re.MULTILINE)
    }
    for key in ("index-url", "extra-index-url"):
        values = (settings.get((section, key)) for section in (":env:", "install", "global"))
        for address in next(filter(None, values), "").split():
            yield address, "pip's settings", key == "index-url"
    if survey.has("uv.lock", "uv.toml") or "uv" in table(toml(survey, Path("pyproject.toml")), "tool"):
        path = Path(environ.get("XDG_CONFIG_HOME", "~/.config"), "uv/uv.toml")
        yield from _uv_indexes(toml(survey, path), survey.name(path))
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        for entry in environ.get(name, "").split():
            yield re.sub(r"^[\w.-]+=", "", entry), name, name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


def _uv_indexes(settings: object, source: str) -> Iterator[tuple[str, str, bool]]:
    yield from ((address, source, True) for address in strings_under(settings, "index-url"))
    yield from ((address, source, False) for address in strings_under(settings, "extra-index-url"))
    indexes = settings.get("index") if isinstance(settings, dict) else None
    for index in indexes if isinstance(indexes, list) else ():
        for address in strings_under(index, "url"):
            yield address, source, table(index).get("default") is True
