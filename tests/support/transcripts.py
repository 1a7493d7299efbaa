"""Reads whole byte streams with the broker's HTTP/1.1 readers."""

from ebpf_egress.broker.http.http1 import RequestReader, ResponseReader
from ebpf_egress.broker.http.messages import Refused


def read_requests(stream, step=None):
    """Feed `step` bytes at a time. Return each whole (request, body, trailers), and if any was refused."""
    reader = RequestReader("http", 80)
    return _read(reader, reader.read_head, stream, step)


def read_responses(stream, step=None, method="GET"):
    reader = ResponseReader()
    return _read(reader, lambda: reader.read_head(method), stream, step)


def _read(reader, read_head, stream, step):
    found, head, body = [], None, b""
    step = step or len(stream) or 1
    try:
        for at in range(0, len(stream), step):
            reader.buffer += stream[at : at + step]
            while head := head or read_head():
                body += b"" if reader.complete else reader.read_body()
                if not reader.complete:
                    break
                found.append((head, body, reader.trailers))
                head, body = None, b""
    except Refused:
        return found, True
    return found, False
