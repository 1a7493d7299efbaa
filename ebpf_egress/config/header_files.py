"""Reads a `headers_file`, which keeps a webhook's secret headers out of the node's settings."""

import re

MAX_BYTES = 64 << 10
_LINE = re.compile(r"([!#$%&'*+.^_`|~0-9A-Za-z-]+)[ \t]*:[ \t]*([\t -~]+)")
_FRAMING = ("host", "content-length", "transfer-encoding", "connection")


def read_headers(path: str) -> dict[str, str]:
    """Read one `Name: value` on each line. ValueError names the file and line, and never a value."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path}: this is larger than {MAX_BYTES >> 10} KiB")
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    headers: dict[str, str] = {}
    for number, line in enumerate(data.decode(encoding, "replace").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line.strip())):
            raise ValueError(f'{path}:{number}: write "Name: value", in printable ASCII')
        if match[1].lower() in _FRAMING or match[1].title() in headers:
            raise ValueError(f"{path}:{number}: {match[1]} is set already")
        headers[match[1].title()] = match[2]
    return headers
