"""Reads the node settings `notify` and `approver`, which name webhooks and commands."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields

EVENTS = ("denied", "held", "alert", "ended")
DEFAULT_EVENTS = frozenset({"alert", "ended", "held"})
_KEYS = ("webhook", "exec", "headers_file")


@dataclass(frozen=True)
class WebhookSetting:
    """Each notification is posted to this URL."""

    url: str
    events: frozenset[str] = DEFAULT_EVENTS
    headers_file: str | None = None


@dataclass(frozen=True)
class ExecSetting:
    """Each notification is given to this command on its standard input."""

    argv: tuple[str, ...]
    events: frozenset[str] = DEFAULT_EVENTS


NotifySetting = WebhookSetting | ExecSetting


@dataclass(frozen=True)
class ApproverSetting:
    target: NotifySetting
    reauthorizations: int = 0
    """It may relay this many for one chain of runs."""


def read_notify(settings: Fields, path: Callable[[str], str]) -> tuple[NotifySetting, ...]:
    """`path` reads the name of a file."""
    entries = (settings.within(node, (*_KEYS, "events"), "notify") for node in settings.items("notify"))
    return tuple(_target(entry, path) for entry in entries)


def read_approver(settings: Fields, path: Callable[[str], str]) -> ApproverSetting | None:
    if "approver" not in settings:
        return None
    fields = settings.section("approver", (*_KEYS, "reauthorizations"))
    return ApproverSetting(_target(fields, path), fields.get("reauthorizations", _count) or 0)


def web_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("write a URL that starts with https:// or http://")
    return text


def _target(fields: Fields, path: Callable[[str], str]) -> NotifySetting:
    if ("webhook" in fields) == ("exec" in fields):
        fields.complain("give either webhook: URL or exec: [COMMAND, ARGUMENT...]")
    events = frozenset(fields.each("events", scalars.one_of(EVENTS))) or DEFAULT_EVENTS
    if "webhook" in fields:
        return WebhookSetting(fields.get("webhook", web_url) or "", events, fields.get("headers_file", path))
    if "headers_file" in fields:
        fields.complain("headers_file is for a webhook", fields.at("headers_file").line)
    words = [word.value for word in fields.items("exec")]
    if "exec" in fields and not (words and all(isinstance(word, str) for word in words)):
        fields.complain("exec: write a list of words, such as [/usr/local/bin/page, --urgent]")
    return ExecSetting(tuple(map(str, words)), events)


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,3}", text):
        raise ValueError("write a whole number from 0 to 999")
    return int(text)
