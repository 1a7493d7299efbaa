"""Takes the framing off an `aws-chunked` body, in which S3's clients send a checksum after the data."""

import re

from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.model.reasons import Reason

_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:;chunk-signature=[0-9a-f*]{1,144})?\r\n")
# Only a checksum and its signature may follow the data, so that the framing can hide nothing else.
_ENDING = re.compile(
    rb"(?:x-amz-checksum-[0-9a-z]{1,16}: ?[0-9A-Za-z+/=]{1,88}(?:\n?\r\n|\n))?"
    rb"(?:x-amz-trailer-signature: ?[0-9a-f*]{1,144}(?:\n?\r\n|\n))?(?:\r\n){0,2}",
    re.IGNORECASE,
)


def unframed(body: bytes, ceiling: int) -> bytes:
    """Return the data. It is shorter than `body`, so it is within the `ceiling` if that is."""
    data, at = bytearray(), 0
    while line := _SIZE.match(body, at):
        size, at = int(line[1], 16), line.end()
        if not size and _ENDING.fullmatch(body, at):
            return bytes(data)
        if not size or body[at + size : at + size + 2] != b"\r\n":
            break
        data += body[at : at + size]
        at += size + 2
    raise Refused(Reason.PAYLOAD_UNREADABLE)
