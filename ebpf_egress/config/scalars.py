"""Reads counts, sizes, durations, times and names as people write them. A ValueError gives the fix."""

import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from fractions import Fraction
from typing import TypeVar

from ebpf_egress.config.sources import quoted, suggestion

T = TypeVar("T")

MAX_COUNT = 2**31 - 1
MAX_SIZE = 2**62
MAX_DURATION = 10 * 365 * 86400
MAX_PROSE = 2000

SLUG = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,126}[A-Za-z0-9])?"
AGENT = r"[A-Za-z0-9](?:[A-Za-z0-9._:@/-]{0,126}[A-Za-z0-9])?"

_WHOLE = r"(?:0|[1-9][0-9]{0,18}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,6})"
_NUMBER = rf"{_WHOLE}(?:\.[0-9]{{1,9}})?"
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ms", Fraction(1, 1000)),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for unit in units.split()
}
_MOMENT = re.compile(
    r"(?P<year>[0-9]{4})(?P<dash>[-/.])(?P<month>[0-9]{1,2})(?P=dash)(?P<day>[0-9]{1,2})"
    r"(?:(?:T|\s+)(?P<time>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?))?"
    r"\s*(?P<zone>Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?)?"
)


def limit(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if text.strip().lower() == "unlimited" else parse(text)


def count(text: str) -> int:
    if not re.fullmatch(_WHOLE, text.strip()):
        raise ValueError("write a whole number with no sign, separator or leading zero, or unlimited")
    return _at_most(int(text), MAX_COUNT)


def size(text: str) -> int:
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text.strip().lower())
    if match and match[2] in ("k", "m", "g", "t"):
        amount = match[1] + match[2].upper()
        raise ValueError(f"the unit is ambiguous; write {amount}iB (powers of 1024) or {amount}B (of 1000)")
    if not match or match[2] not in _BYTES or ("." in match[1] and _BYTES[match[2]] == 1):
        raise ValueError("write a size such as 10MiB, 1.5GB or 4096, with no sign or comma, or unlimited")
    return _at_most(int(Fraction(match[1]) * _BYTES[match[2]]), MAX_SIZE)


def duration(text: str) -> float:
    text = text.strip().lower()
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise ValueError(f"this could be a fraction or thousands; write {text}s or {text.replace('.', '')}")
    text += "s" if re.fullmatch(_NUMBER, text) else ""
    term = rf"((?:0(?=[0-9]))?{_NUMBER})\s*([a-z]+)\s*"
    terms = re.findall(term, text) if re.fullmatch(f"(?:{term}){{1,6}}", text) else []
    if not terms or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError("write a duration such as 90s, 30m, 1h30m or 7d, or unlimited")
    seconds = sum(Fraction(amount) * _SECONDS[unit] for amount, unit in terms)
    if not 0 < seconds <= MAX_DURATION:
        raise ValueError("a duration is more than zero and at most ten years; for no limit write unlimited")
    return int(seconds) if seconds == int(seconds) else float(seconds)


def moment(text: str, *, assume_utc: bool = False) -> float:
    """Return Unix seconds. A date alone or a time with no zone is ambiguous, so it needs `assume_utc`."""
    match = _MOMENT.fullmatch(text.strip().upper())
    if not match:
        raise ValueError("write a date, time and zone, year first, such as 2027-09-30T00:00:00Z")
    hour, _, rest = (match["time"] or "00:00:00").partition(":")
    local = f"{match['year']}-{match['month']:0>2}-{match['day']:0>2}T{hour:0>2}:{rest}"
    zone = match["zone"] if match["zone"] and match["zone"][0] in "+-" else "Z"
    try:
        parsed = datetime.fromisoformat(local + zone)
    except ValueError as error:
        raise ValueError(f"there is no such time ({error}); the order is year, month, day") from None
    if not assume_utc and not (match["time"] and match["zone"]):
        missing = "zone" if match["time"] else "time of day"
        raise ValueError(f"it has no {missing}; write {local}{zone} or the moment that you mean")
    if not 1970 <= parsed.year <= 2200:
        raise ValueError("the year must be 1970 to 2200; a rule that never expires has no expires_at")
    return parsed.astimezone(UTC).timestamp()


def slug(text: str) -> str:
    if not re.fullmatch(SLUG, text):
        raise ValueError('use up to 128 ASCII letters, digits and "._-", with no sign at either end')
    return text


def as_slug(text: str, default: str) -> str:
    """Make a name from text that nobody wrote as one, such as a file's stem."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:120].strip("._-") or default


def lower_slug(text: str) -> str:
    return slug(text).lower()


def agent(text: str) -> str:
    if not re.fullmatch(AGENT, text):
        raise ValueError('use up to 128 ASCII letters, digits and "._-:@/", with no sign at either end')
    return text


def identity(text: str) -> str:
    """Check an identity. It names a folder of credentials, so it must not lead out of that folder."""
    if not 0 < len(text) <= 255 or not text.isprintable():
        raise ValueError("use 1 to 255 printable characters")
    if text.startswith("/") or {".", ".."} & set(text.split("/")):
        raise ValueError('it cannot start with "/" or have a "." or ".." part')
    return text


def prose(text: str) -> str:
    if len(text) > MAX_PROSE:
        raise ValueError(f"use at most {MAX_PROSE} characters")
    return " ".join(text.split())


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    spelled = {choice.lower(): choice for choice in choices}

    def parse(text: str) -> str:
        if text.lower() in spelled:
            return spelled[text.lower()]
        if len(words := re.split(r"[,\s]+", text.lower())) > 1 and all(word in spelled for word in words):
            raise ValueError(f"write several as a list: [{', '.join(spelled[word] for word in words)}]")
        raise ValueError(f"not known{suggestion(text, choices)}")

    return parse


def version(text: str) -> int:
    if text not in ("1", "1.0"):
        raise ValueError(f"this release reads version 1, not {quoted(text)}")
    return 1


def exact_size(amount: int) -> str:
    """Return the shortest spelling that `size` reads back as the same number."""
    units = [(amount // _BYTES[u.lower()], u) for u in ("TiB", "GiB", "MiB", "KiB", "TB", "GB", "MB", "kB")]
    whole = [(n, unit) for n, unit in units if n and n * _BYTES[unit.lower()] == amount]
    return "{}{}".format(*min(whole, default=(amount, "B")))


def _at_most(value: int, most: int) -> int:
    if value > most:
        raise ValueError(f"the most is {most}; for no limit write unlimited")
    return value
