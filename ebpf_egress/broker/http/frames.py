"""Cuts the bytes of an HTTP/2 connection into frames, so that h2's cost for each frame stays bounded."""

import struct

from h2.frame_buffer import FrameBuffer
from hyperframe.frame import DataFrame, Frame

from ebpf_egress.broker import limits

# The first word holds the length and the type. The others are the flags and the stream.
_HEADER = struct.Struct("!IBI")


class JoiningFrameBuffer(FrameBuffer):
    """This joins each run of plain DATA frames on one stream, and gives only so many frames in one turn."""

    _left = limits.FRAMES_IN_A_TURN

    def __next__(self) -> Frame:
        if self._left <= 0:
            raise StopIteration
        self._left -= 1
        frame = super().__next__()
        if isinstance(frame, DataFrame) and not frame.flags:
            self._join_following(frame)
            vars(frame)["_body_repr"] = str  # h2 would otherwise spell all the data in hex, for no log.
        return frame

    def end_turn(self) -> bytes:
        """If the turn ran out of frames, give back the bytes that are still to be parsed."""
        rest = b""
        if self._left <= 0:
            rest, self._data = bytes(self._data), bytearray()
        self._left = limits.FRAMES_IN_A_TURN
        return rest

    def _join_following(self, frame: DataFrame) -> None:
        data, at = self._data, 0
        pieces: list[bytes | bytearray] = [frame.data]
        while self._left > 0 and len(data) - at >= _HEADER.size:
            length_and_type, flags, stream = _HEADER.unpack_from(data, at)
            length, kind = divmod(length_and_type, 256)
            start = at + _HEADER.size
            is_plain = (kind, flags, stream) == (DataFrame.type, 0, frame.stream_id)
            if not is_plain or length > self.max_frame_size or start + length > len(data):
                break
            pieces.append(data[start : (at := start + length)])
            self._left -= 1
        del data[:at]
        frame.data = b"".join(pieces)
