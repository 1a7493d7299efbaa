"""Routes a request from the agent to what will serve it."""

from ebpf_egress.broker.downstream.api import ApiCall
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.exchange import Exchange
from ebpf_egress.broker.http.interfaces import AgentSide, RequestListener
from ebpf_egress.broker.http.messages import Refused, Request
from ebpf_egress.node.workers import API_ADDRESS


def listener_for(caller: Caller, side: AgentSide, request: Request) -> RequestListener:
    if caller.flow.address == API_ADDRESS:
        return ApiCall(caller, side, request)
    try:
        request.settle_host(caller.server_name)
    except Refused as refused:
        return Exchange(caller, side, request, refused.reason)
    return Exchange(caller, side, request)
