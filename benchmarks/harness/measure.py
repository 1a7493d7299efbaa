"""Contenders are measured in interleaved rounds, which give the rows of the results."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Plan:
    """A plan says how many rounds to take, and how long one timed load should last."""

    rounds: int
    seconds: float
    warm_up: bool = True

    def sliced(self, slices: int) -> "Plan":
        """Split the time into more, shorter rounds, for ratios close to 1 that drift would hide."""
        return Plan(self.rounds * slices, self.seconds / slices)

    def interleave(self, **contenders: Callable[[], float]) -> dict[str, list[float]]:
        """Measure each contender once a round, after a round of warming up.

        Every other round goes backwards, so that drift in the machine favours nobody.
        """
        found: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(self.rounds + self.warm_up):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                found[name].append(contenders[name]())
        return {name: figures[self.warm_up :] for name, figures in found.items()}


@dataclass(frozen=True)
class Row:
    """A row has one figure for each round, for us and perhaps a peer.

    A target bounds the ratio of ours to theirs, or with no peer the median of ours.
    """

    work: str
    unit: str
    ours: Sequence[float]
    beside: str | None = None
    theirs: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=bool(self.beside))]

    @property
    def figure(self) -> float:
        """The target bounds this figure. Ratios are taken within a round, where the noise is shared."""
        return median(self.ratios or self.ours)

    @property
    def interval(self) -> tuple[float, float]:
        """Give a 95% confidence interval of `figure`, from the order of the rounds alone.

        Under nine rounds it is their whole range, which for five or fewer has less confidence than that.
        """
        ordered = sorted(self.ratios or self.ours)
        tails = itertools.accumulate(math.comb(len(ordered), below) for below in range(len(ordered)))
        outside = max(sum(40 * tail <= 2 ** len(ordered) for tail in tails) - 1, 0)
        return ordered[outside], ordered[-1 - outside]

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.figure >= self.at_least
        return None if self.at_most is None else self.figure <= self.at_most


def percentile(figures: Sequence[float], percent: float) -> float:
    """Return a percentile by nearest rank, so that it is always a figure that was seen."""
    return sorted(figures)[max(0, math.ceil(len(figures) * percent / 100) - 1)]
