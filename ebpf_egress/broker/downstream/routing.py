"""Routes a request from the agent to the broker's own API or to an exchange with an origin."""

from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.downstream.api import ApiCall
from ebpf_egress.broker.downstream.short_names import complete_host
from ebpf_egress.broker.exchange import Exchange
from ebpf_egress.broker.http.interfaces import DownstreamSide, RequestListener
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.model.worker import API_ADDRESS


def listener_for(
    connection: DownstreamConnection, downstream: DownstreamSide, request: RequestHead
) -> RequestListener:
    if connection.destination.address == API_ADDRESS:
        return ApiCall(connection, downstream, request)
    try:
        request.settle_host(connection.server_name)
    except Refused as refused:
        return Exchange(connection, downstream, request, refused.reason)
    complete_host(connection, request)
    return Exchange(connection, downstream, request)
