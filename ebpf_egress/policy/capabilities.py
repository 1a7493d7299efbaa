"""The closed set of capabilities, and which of them a request or a response needs."""

from collections.abc import Iterable

READ = "read-only-fetch"
FORM = "form-submission"
UPLOAD = "file-transfer-outbound"
WRITE = "authenticated-write"
DOWNLOAD = "file-transfer-inbound"
TUNNEL = "tunnel"

CAPABILITIES = (READ, FORM, UPLOAD, WRITE, DOWNLOAD, TUNNEL)
EVERYTHING = frozenset(CAPABILITIES)
READING = frozenset({READ, DOWNLOAD})
WRITING = frozenset({FORM, UPLOAD, WRITE})

READ_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_BODY_METHODS = frozenset({"POST", "PUT", "PATCH"})

_GIT_FETCH = "application/x-git-upload-pack-request"
_GIT_PUSH = "application/x-git-receive-pack-request"
_FILE_TYPES = frozenset(
    f"application/{subtype}"
    for subtype in """
    octet-stream binary zip x-zip x-zip-compressed gzip x-gzip x-tar x-gtar tar x-compress x-compressed
    x-compressed-tar x-bzip x-bzip2 x-xz x-lzma x-lzip x-lz4 zstd x-zstd x-7z-compressed vnd.rar x-rar
    x-rar-compressed x-cpio x-archive java-archive x-java-archive java-vm vnd.android.package-archive
    vnd.debian.binary-package x-debian-package x-deb x-rpm x-redhat-package-manager x-iso9660-image
    x-apple-diskimage vnd.ms-cab-compressed x-msi x-msdownload x-msdos-program x-dosexec x-executable x-elf
    x-pie-executable x-sharedlib x-mach-binary vnd.microsoft.portable-executable x-sh x-shellscript
    x-python-code force-download x-download
    """.split()  # noqa: SIM905
) | {"binary/octet-stream", "text/x-shellscript", "text/x-sh"}
_ARCHIVE_SUFFIXES = ("+zip", "+gzip", "+zstd", ".tar", ".tar.gzip")
_MEDIA = ("image/", "audio/", "video/", "font/", "model/", "application/pdf", "application/wasm")


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def given_by(methods: Iterable[str]) -> frozenset[str]:
    """Return the capabilities that a rule with `methods` alone permits."""
    return frozenset().union(*(READING if method in READ_METHODS else WRITING for method in methods))


def needed_by_request(
    method: str,
    path: str = "/",
    *,
    has_body: bool = False,
    content_type: str | None = None,
    has_file: bool = False,
    upgrade: bool = False,
) -> frozenset[str]:
    """Return the capabilities that a request needs.

    `has_file` says that the body was seen to hold a multipart file part, or binary or archive bytes.
    git's fetch is the one POST that needs only READ. `decide()` asks more of it on a wildcard host.
    """
    kind = media_type(content_type)
    if not has_body:
        return frozenset({READ if method in READ_METHODS and not upgrade else WRITE})
    if method == "POST" and kind == _GIT_FETCH and path.endswith("/git-upload-pack") and not upgrade:
        return frozenset({READ})
    is_form = kind == "application/x-www-form-urlencoded"
    if has_file or kind == _GIT_PUSH or _is_file(kind) or kind.startswith(_MEDIA):
        needed = {UPLOAD, FORM} if is_form else {UPLOAD}
    else:
        needed = {FORM if is_form or kind.startswith("multipart/") else WRITE}
    # A form body must not turn DELETE into a mere form submission.
    if upgrade or method not in _BODY_METHODS:
        needed.add(WRITE)
    return frozenset(needed)


def needed_by_response(content_type: str | None, content_disposition: str | None = None) -> frozenset[str]:
    # RFC 6266: a disposition that the client does not know is an attachment.
    disposition = media_type(content_disposition)
    is_attachment = disposition not in ("", "inline") and "=" not in disposition
    return frozenset({DOWNLOAD} if is_attachment or _is_file(media_type(content_type)) else ())


def _is_file(kind: str) -> bool:
    return kind in _FILE_TYPES or kind.endswith(_ARCHIVE_SUFFIXES)
