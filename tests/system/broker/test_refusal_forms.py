"""Each real client prints why its request was refused."""

import sys

import pytest

from tests.support.contracts import contract_flags
from tests.support.real_clients import model_turn
from tests.system.broker.helpers import numbers

SAID = (
    "ebpf-egress refused this request because the run's contract does not list this path (path-not-allowed)"
)
BOTO3 = """
import boto3, sys
keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "eu-west-1"}
getattr(boto3.client(sys.argv[2], endpoint_url=sys.argv[1], **keys), sys.argv[3])()
"""
GRPC = """
import grpc, sys
grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()).unary_unary("/closed/Echo")(b"")
"""
MCP = """
import asyncio, mcp, sys
from mcp.client.streamable_http import streamable_http_client
async def main():
    async with streamable_http_client(sys.argv[1]) as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
asyncio.run(main())
"""
NO_METADATA = "env", "AWS_EC2_METADATA_DISABLED=true", sys.executable, "-c", BOTO3
CLIENTS = {
    "openai": lambda host: model_turn("openai", f"https://{host}"),
    "anthropic-node": lambda host: model_turn("anthropic-node", f"https://{host}"),
    "gh": lambda host: [
        *("env", f"GH_HOST={host}", "GH_ENTERPRISE_TOKEN=test", "GH_NO_UPDATE_NOTIFIER=1"),
        *("sh", "-c", "gh api user >/dev/null"),
    ],
    "git": lambda host: ["git", "ls-remote", f"https://{host}/repo"],
    "s3": lambda host: [*NO_METADATA, f"https://{host}", "s3", "list_buckets"],
    "sts": lambda host: [*NO_METADATA, f"https://{host}", "sts", "get_caller_identity"],
    "dynamodb": lambda host: [*NO_METADATA, f"https://{host}", "dynamodb", "list_tables"],
    "grpc": lambda host: [sys.executable, "-c", GRPC, host],
    "mcp": lambda host: [sys.executable, "-c", MCP, f"https://{host}/mcp"],
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_prints_the_reason(site, host, origin, name):
    home = site.scratch / f"home-{next(numbers)}"
    home.mkdir()
    flags = contract_flags(site, {"destination": f"https://{host}/open"})

    done = site.egress("run", *flags, "--", "env", f"HOME={home}", *CLIENTS[name](host))

    assert done.returncode == 1 or name == "git"
    assert SAID in done.stderr.replace("\\'", "'")
    assert origin.requests == []


def test_a_browser_gets_a_page_and_a_fetch_call_gets_json(start, host, origin):
    agent = start({"destination": f"https://{host}/open"})
    browser = {"Accept": "text/html,*/*", "User-Agent": "Mozilla/5.0"}

    page = agent.ask("GET", f"https://{host}/closed", headers=browser)

    assert (page.status, page.headers.get_content_type()) == (403, "text/html")
    assert b"(path-not-allowed)" in page.body
    assert (
        agent.denial(agent.ask_fetch("GET", f"https://{host}/closed", headers=browser)) == "path-not-allowed"
    )


@pytest.mark.parametrize(
    "body", ['{"jsonrpc": "2.0", "method": "notifications/initialized"}', "{", '{"id": 1}']
)
def test_what_is_no_json_rpc_call_gets_the_403(start, host, origin, body):
    agent = start({"destination": f"https://{host}/open"})
    accept = {"Accept": "application/json, text/event-stream"}

    assert agent.denial(agent.ask("POST", f"https://{host}/mcp", body, accept)) == "path-not-allowed"
