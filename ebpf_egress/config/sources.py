"""The files that a policy is read from, and what can be wrong with them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

from ebpf_egress.errors import InvalidInput
from ebpf_egress.text import printable


class Source(NamedTuple):
    name: str
    data: bytes


class Place(NamedTuple):
    """A line of a file. A flag, or a file as a whole, has line 0."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Problem(NamedTuple):
    place: Place
    message: str

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.message}" if self.place.file else self.message)


class PolicyError(InvalidInput):
    """Everything that is wrong with a policy, one problem a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refusal(message: str, file: str = "", line: int = 0) -> PolicyError:
    return PolicyError([Problem(Place(file, line), message)])


def quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= 100 else f'"{text[:97]}..."'


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the likely spelling, or else what there is to choose from."""
    known = {choice.lower(): choice for choice in choices}
    swapped = [choice for choice in known if sorted(choice) == sorted(word.lower())]
    if close := get_close_matches(word.lower()[:100], known, n=1, cutoff=0.7) or swapped:
        return f'; did you mean "{known[close[0]]}"?'
    return f"; use one of: {', '.join(known.values())}" if 0 < len(known) <= 16 else ""
