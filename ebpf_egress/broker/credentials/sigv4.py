"""Signs a request again with AWS Signature Version 4, through botocore. It is imported on first use."""

import re
from collections.abc import Callable
from hashlib import sha256
from urllib.parse import quote_from_bytes, unquote_to_bytes

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from ebpf_egress.broker.credentials.aws_chunked import ChunkSigner
from ebpf_egress.broker.credentials.header import remove_headers
from ebpf_egress.broker.credentials.target import without_parameters
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.config.secret_formats import AwsKeys
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.credentials import SigningScope

_HASH = b"x-amz-content-sha256"
_SIGNED_CHUNKS = b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
_KNOWN_HASH = re.compile(
    rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER|%b(-TRAILER)?" % _SIGNED_CHUNKS
)
_SIGNED = (b"x-amz", b"content-type", b"content-md5", b"content-encoding")
_ADDED = ("X-Amz-Date", "X-Amz-Security-Token", "Authorization")
_OURS = frozenset((*(name.lower().encode() for name in _ADDED), _HASH))
_PRESIGNED = frozenset(
    b"x-amz-" + name
    for name in b"algorithm credential date expires signedheaders signature security-token".split()
)
_PRESIGNED_V2 = _PRESIGNED | {b"awsaccesskeyid", b"signature", b"expires"}


class _Signer(SigV4Auth):  # type: ignore[misc]
    """botocore's own signer for S3 would replace the payload's hash, and the client has stated that."""

    is_s3 = False

    def _normalize_url_path(self, path: str) -> str:
        return path if self.is_s3 else str(super()._normalize_url_path(path))


def sign(
    request: RequestHead, scope: SigningScope, keys: AwsKeys, body: list[bytes] | None
) -> tuple[bytes, ChunkSigner | None]:
    """Sign the outbound head. Return the signature, and a signer if each chunk of the body needs one too.

    `body` is None unless all of it is held. The origin checks the body against a hash that the client stated.
    """
    stated = _payload_hash(request, scope, body)
    path, _, query = request.target.partition(b"?")
    presigned = _PRESIGNED_V2 if b"AWSAccessKeyId=" in query else _PRESIGNED
    if (kept := without_parameters(query, presigned.__contains__)) != query:
        request.target = path + b"?" + kept if kept else path
    remove_headers(request, _OURS)
    request.headers.append((b"X-Amz-Content-SHA256", stated))
    if scope.is_s3:
        path = b"/".join(map(_canonical, path.split(b"/")))
    pairs = (parameter.replace(b"+", b" ").partition(b"=") for parameter in kept.split(b"&") if parameter)
    query = b"&".join(_canonical(name) + b"=" + _canonical(value) for name, _, value in pairs)
    try:
        signed = AWSRequest(
            request.method, f"https://{request.authority.decode()}{path.decode()}?{query.decode()}"
        )
        signed.headers["Host"] = request.authority.decode()
        for name, value in request.headers:
            if name.lower().startswith(_SIGNED):
                signed.headers[name.decode()] = value.decode()
    except UnicodeDecodeError:
        raise Refused from None
    signer = _Signer(Credentials(keys.access_key_id, keys.secret_access_key, keys.session_token), *scope)
    signer.is_s3 = scope.is_s3
    signer.add_auth(signed)
    request.headers += [(n.encode(), signed.headers[n].encode()) for n in _ADDED if n in signed.headers]
    signature: str = signed.headers["Authorization"].rpartition("=")[2]
    if not stated.startswith(_SIGNED_CHUNKS):
        return signature.encode(), None
    return signature.encode(), ChunkSigner(_chain(signer, signed, signature))


def _chain(signer: _Signer, signed: AWSRequest, previous: str) -> Callable[[str], bytes]:
    context = f"{signed.context['timestamp']}\n{signer.credential_scope(signed)}"

    def next_signature(template: str) -> bytes:
        nonlocal previous
        previous = str(signer.signature(template.format(f"{context}\n{previous}"), signed))
        return previous.encode()

    return next_signature


def _payload_hash(request: RequestHead, scope: SigningScope, body: list[bytes] | None) -> bytes:
    if stated := request.fields.get(_HASH, b"").strip():
        if not _KNOWN_HASH.fullmatch(stated):
            raise Refused(Reason.PAYLOAD_UNREADABLE)
        return stated
    if body is not None:
        return sha256(b"".join(body)).hexdigest().encode()
    if scope.is_s3:
        return b"UNSIGNED-PAYLOAD"
    raise Refused(Reason.PAYLOAD_UNREADABLE)


def _canonical(text: bytes) -> bytes:
    return quote_from_bytes(unquote_to_bytes(text), "").encode()
