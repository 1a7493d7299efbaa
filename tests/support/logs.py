"""These functions fill an audit log and look at its files."""

import contextlib
import hashlib
import json
import resource

from tests.support.events import decision


def fill(log, count):
    for number in range(count):
        log.append(decision(path=f"/{number}"))


def files(folder):
    return sorted(folder.glob("*.jsonl"))


def sealed_line(record):
    """Seal a record as the manual says to, without the product's code. It must end with `prev`."""
    body = json.dumps(record, separators=(",", ":")).encode()[:-1]
    return b'%b,"hash":"%b"}\n' % (body, hashlib.sha256(body).hexdigest().encode())


def write_log(folder, events):
    """Write a log from dictionaries, as another release might, and give its records."""
    lines, prev = [], "0" * 64
    for seq, event in enumerate(events, 1):
        start = {"v": 1, "seq": seq, "ts": "2027-01-01T00:00:00.000Z", "node": "node-1"}
        lines.append(sealed_line(start | event | {"prev": prev}))
        prev = json.loads(lines[-1])["hash"]
    folder.mkdir(exist_ok=True)
    (folder / f"{1:016d}.jsonl").write_bytes(b"".join(lines))
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def files_limited_to(size):
    """Make each write past that size fail, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
