"""The relay carries frames between two tap devices as a real link would: late, slowly, or not at all.

It does netem's work, because many kernels are built without netem. It runs as a script, in a process of its
own, so that the threads of the lab's origins do not hold it up. It ends when its standard input closes.
"""

import heapq
import itertools
import json
import os
import random
import select
import sys
import time
from typing import NamedTuple

FRAME_BYTES = 65536 + 14
BATCH = 64
IN_FLIGHT_FRAMES = 100_000
LEAST_REORDERING_SECONDS = 0.002
ARP, IPV6, ICMPV6 = b"\x08\x06", b"\x86\xdd", 58
NEIGHBOUR_DISCOVERY = range(133, 138)


class Impairment(NamedTuple):
    """Each figure but `rtt` holds for each direction by itself."""

    rtt: float = 0
    """This is the round trip, in seconds."""
    loss: float = 0
    """This share of the packets is dropped."""
    reorder: float = 0
    """This share of the packets arrives late by a quarter of the round trip, or by 2 ms if that is more."""
    rate: float = 0
    """This is in bits a second, and 0 is no limit."""
    queue: int = 256 * 1024
    """This many bytes may wait for `rate`. A packet that finds the queue full is dropped."""
    seed: int = 0


class Direction:
    """Holds the frames that are on their way from one tap to the other."""

    def __init__(self, source: int, sink: int, impairment: Impairment, chance: random.Random) -> None:
        self.source, self._sink = source, sink
        self._impairment = impairment
        self._chance = chance
        self._order = itertools.count()
        self._busy_until = 0.0
        self.in_flight: list[tuple[float, int, bytes]] = []

    def read(self) -> None:
        now = time.monotonic()
        for _ in range(BATCH):
            try:
                frame = os.read(self.source, FRAME_BYTES)
            except BlockingIOError:
                return
            if (arrival := self._arrival(frame, now)) is not None:
                heapq.heappush(self.in_flight, (arrival, next(self._order), frame))

    def deliver(self) -> None:
        now = time.monotonic()
        for _ in range(BATCH):
            if not self.in_flight or self.in_flight[0][0] > now:
                return
            os.write(self._sink, heapq.heappop(self.in_flight)[2])

    def _arrival(self, frame: bytes, now: float) -> float | None:
        """Return when the frame reaches the far end, or None if it is lost."""
        rtt, loss, reorder, rate, queue, _ = self._impairment
        if _finds_neighbours(frame):
            return now  # On a real path these go only as far as the first router.
        if len(self.in_flight) >= IN_FLIGHT_FRAMES or (loss and self._chance.random() < loss):
            return None
        if rate:
            if (self._busy_until - now) * rate / 8 > queue:
                return None
            now = self._busy_until = max(self._busy_until, now) + len(frame) * 8 / rate
        if reorder and self._chance.random() < reorder:
            now += max(rtt / 4, LEAST_REORDERING_SECONDS)
        return now + rtt / 2


def _finds_neighbours(frame: bytes) -> bool:
    kind = frame[12:14]
    return kind == ARP or (
        kind == IPV6 and len(frame) > 54 and frame[20] == ICMPV6 and frame[54] in NEIGHBOUR_DISCOVERY
    )


def relay(near: int, far: int, impairment: Impairment) -> None:
    directions = [
        Direction(source, sink, impairment, random.Random(2 * impairment.seed + number))
        for number, (source, sink) in enumerate([(near, far), (far, near)])
    ]
    print("ready", flush=True)
    while True:
        due = min((d.in_flight[0][0] for d in directions if d.in_flight), default=None)
        patience = None if due is None else max(0, due - time.monotonic())
        readable, _, _ = select.select([0, near, far], [], [], patience)
        if 0 in readable:
            return
        for direction in directions:
            if direction.source in readable:
                direction.read()
            direction.deliver()


if __name__ == "__main__":
    # select() takes only low descriptors, but unlike poll() it can wait for less than a millisecond.
    relay(os.dup(int(sys.argv[1])), os.dup(int(sys.argv[2])), Impairment(*json.loads(sys.argv[3])))
