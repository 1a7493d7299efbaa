"""These responses are not well formed. curl reads the body "hello" from each of those that are accepted."""

OK = b"HTTP/1.1 200 OK\r\n"
END = b"Content-Length: 5\r\n\r\nhello"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
CHUNKS = b"\r\n5\r\nhello\r\n0\r\n\r\n"

ACCEPTED = {
    "the same length twice": OK + b"Content-Length: 5\r\n" + END,
    "the same length in a list": OK + b"Content-Length: 5, 5\r\n\r\nhello",
    "bare line feeds": b"HTTP/1.1 200 OK\nX-Note: a b\nContent-Length: 5\n\nhello",
    "a bare line feed at the end": OK + b"Content-Length: 5\r\n\nhello",
    "a folded line": OK + b"X-Note: a\r\n  b\r\n" + END,
    "a space before the colon": OK + b"X-Note : a b\r\n" + END,
    "a space in a name": OK + b"X Y: z\r\n" + END,
    "a control character": OK + b"X-Note: a\x01b\r\n" + END,
    "two spaces in the status line": b"HTTP/1.1  200  OK\r\n" + END,
    "the identity coding": OK + b"Transfer-Encoding: identity\r\n" + END,
    "chunked twice": OK + CHUNKED + CHUNKED + CHUNKS,
    "a space after a chunk's size": OK + CHUNKED + b"\r\n5 \r\nhello\r\n0\r\n\r\n",
    "bare line feeds in chunks": OK + CHUNKED + b"\r\n5\nhello\n0\n\n",
}

AMBIGUOUS = {
    "two lengths": (OK + b"Content-Length: 4\r\n" + END, "not one number"),
    "a negative length": (OK + b"Content-Length: -5\r\n\r\nhello", "not one number"),
    "a length and chunks": (OK + b"Content-Length: 5\r\n" + CHUNKED + CHUNKS, "both"),
    "another coding": (OK + b"Transfer-Encoding: gzip\r\n" + CHUNKED + CHUNKS, "other than chunked"),
    "another protocol": (b"SSH-2.0-OpenSSH_9.2\r\n", "not HTTP"),
}
