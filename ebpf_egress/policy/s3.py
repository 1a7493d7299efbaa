"""Finds the other resources that a request to S3 names, since our signature would vouch for them too."""

import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote

from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.request import RequestFacts

_AWS_HOST = re.compile(r"(?:(?P<bucket>.+)\.)?(?P<endpoint>s3(?:[.-][a-z0-9.-]*)?\.amazonaws\.com(?:\.cn)?)")
_SOURCE = re.compile(r"/?(?P<bucket>[A-Za-z0-9][A-Za-z0-9._-]*)(?P<key>/.+)", re.DOTALL)
_VERSION = re.compile(r"\?versionId=[\w.%+-]*$")
_COPY_SOURCE = "x-amz-copy-source"
# A grant names an account, and the others name a key or a URL in a way that differs between servers.
_NEVER_INSIDE = ("x-amz-grant-", "x-amz-rename-source", "x-amz-website-redirect-location")


def named_resources(
    request: RequestFacts, destinations: tuple[Destination, ...]
) -> Iterator[tuple[str, RequestFacts | None]]:
    """Yield each header that names a resource, with the same request made of that resource.

    The second is None if the resource has no URL that is certain. S3 takes these headers in the query too.
    """
    for name, value in (*request.headers, *parse_qsl(request.query.replace(";", "&"))):
        name = name.lower().replace("_", "-")
        if name == _COPY_SOURCE:
            yield name, _copy_source(request, value.strip(), destinations)
        elif name.startswith(_NEVER_INSIDE):
            yield next(known for known in _NEVER_INSIDE if name.startswith(known)).rstrip("-"), None


def _copy_source(
    request: RequestFacts, value: str, destinations: tuple[Destination, ...]
) -> RequestFacts | None:
    value = _VERSION.sub("", value)
    source = _SOURCE.fullmatch(unquote(value, errors="surrogateescape"))
    if not source or re.search(r"[?#,]", value):
        return None
    bucket, key = source["bucket"], quote(source["key"], safe="/!$&'()*+,=:@", errors="surrogateescape")
    if aws := _AWS_HOST.fullmatch(request.host):
        if aws["bucket"]:
            return request._replace(host=f"{bucket}.{aws['endpoint']}", path=key)
        return request._replace(path=f"/{bucket}{key}")
    # Another server's name does not show whether it holds a bucket, so the rule itself must name the bucket.
    here = [to for to in destinations if to.host == request.host]
    if any(to.path and to.path[0] == bucket for to in here):
        return request._replace(path=f"/{bucket}{key}")
    if request.host.partition(".")[0] == bucket and not any(to.path for to in here):
        return request._replace(path=key) if here else None
    return None
