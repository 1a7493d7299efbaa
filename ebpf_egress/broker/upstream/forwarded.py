"""Sends plain HTTP requests to the upstream proxy in absolute form, as proxies refuse CONNECT to 80."""

from collections.abc import Callable

from ebpf_egress.broker.http.interfaces import ResponseListener
from ebpf_egress.broker.http.messages import Refused, RequestHead, ResponseHead
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.broker.upstream.http1 import UpstreamHttp1
from ebpf_egress.model.proxy import UpstreamProxy, authority
from ebpf_egress.proxy.messages import ProxyFailure, authorization, own_answer

# In a pool's key, this stands for the scheme of such requests, which share no connection with the others.
FORWARDABLE = "forwardable http"
# The proxy would echo these to the agent, with its password.
_ECHOED = ("TRACE", "TRACK")


def can_be_forwarded(request: RequestHead) -> bool:
    """Any other request needs a tunnel."""
    return (
        request.scheme == "http"
        and not (request.http2 or request.websocket)
        and request.method.upper() not in _ECHOED
    )


class ForwardedHttp1(UpstreamHttp1):
    def __init__(
        self,
        transport: Transport,
        destination: LedgerDestination,
        on_idle: Callable[[UpstreamHttp1, bool], None],
        proxy: UpstreamProxy,
    ) -> None:
        try:
            value = authorization(proxy)
        except ProxyFailure as failure:
            transport.abort()
            raise Refused(failure.reason, failure.cause) from None
        super().__init__(transport, destination, on_idle)
        self._proxy = proxy
        self._authorization = b"Proxy-Authorization: %b\r\n" % value.encode() if value else b""

    def send(self, listener: ResponseListener, request: RequestHead, head: bytes) -> UpstreamHttp1:
        origin = authority(request.host, request.port).removesuffix(":80").encode()
        target = b"" if request.target == b"*" else request.target
        line = b"%b http://%b%b HTTP/1.1\r\n" % (request.method.encode(), origin, target)
        return super().send(listener, request, line + self._authorization + head.partition(b"\r\n")[2])

    def _check_response(self, response: ResponseHead) -> None:
        """The proxy's own error page is never relayed, since some quote the request with its password."""
        if failure := own_answer(self._proxy, response.status, response.fields):
            raise Refused(failure.reason, failure.cause)
