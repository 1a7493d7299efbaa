"""Joining DATA frames and parsing in turns change nothing that a stream receives."""

import itertools
from random import Random

import pytest
from h2.exceptions import FrameTooLargeError, ProtocolError
from h2.frame_buffer import FrameBuffer
from hyperframe.frame import DataFrame, HeadersFrame, PingFrame

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.frames import JoiningFrameBuffer

MAX_FRAME = 16384


def new(kind):
    buffer = kind()
    buffer.max_frame_size = MAX_FRAME
    return buffer


def some_frame(random):
    stream, data = random.choice([1, 1, 1, 1, 3]), random.randbytes(random.choice([0, 1, 9, 300]))
    return random.choice(
        [
            *[DataFrame(stream, data)] * 8,
            DataFrame(stream, data, flags=["END_STREAM"]),
            DataFrame(stream, data, flags=["PADDED"], pad_length=3),
            HeadersFrame(stream, data, flags=["END_HEADERS"]),
            PingFrame(),
        ]
    )


def meaning(frames):
    runs = itertools.groupby(frames, lambda frame: (type(frame), frame.stream_id, set(frame.flags)))
    return [(kind, b"".join(frame.serialize_body() for frame in run)) for kind, run in runs]


@pytest.mark.parametrize("seed", range(5))
def test_the_frames_mean_what_h2_alone_would_read(seed):
    random, plain, joining = Random(seed), new(FrameBuffer), new(JoiningFrameBuffer)
    wire = b"".join(some_frame(random).serialize() for _ in range(3000))
    plain.add_data(wire)
    frames, handed_back = [], 0
    while wire:
        cut = random.choice([1, 8, 500, 60_000])
        joining.add_data(wire[:cut])
        turn = list(joining)
        assert len(turn) <= limits.FRAMES_IN_A_TURN
        rest = joining.end_turn()
        frames, wire, handed_back = frames + turn, rest + wire[cut:], handed_back + len(rest)
    assert meaning(frames) == meaning(plain)
    assert handed_back and len(frames) < 2500


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ([DataFrame(1, b"a"), DataFrame(1, bytes(MAX_FRAME + 1))], FrameTooLargeError),
        ([DataFrame(1, b"a"), HeadersFrame(1, b"a"), DataFrame(1, b"a")], ProtocolError),
    ],
)
def test_a_frame_that_h2_refuses_is_not_joined(frames, error):
    buffer = new(JoiningFrameBuffer)
    buffer.add_data(b"".join(frame.serialize() for frame in frames))
    with pytest.raises(error):
        list(buffer)
