"""Routes a request from the agent to what will serve it."""

from ebpf_egress.broker.api import ApiCall
from ebpf_egress.broker.caller import Caller
from ebpf_egress.broker.exchange import Exchange
from ebpf_egress.broker.messages import Refused, Request
from ebpf_egress.broker.pool import API_ADDRESS
from ebpf_egress.broker.sides import AgentSide, RequestListener


def listener_for(caller: Caller, side: AgentSide, request: Request) -> RequestListener:
    if caller.flow.address == API_ADDRESS:
        return ApiCall(caller, side, request)
    try:
        request.settle_host(caller.server_name)
    except Refused as refused:
        return Exchange(caller, side, request, refused.reason)
    return Exchange(caller, side, request)
