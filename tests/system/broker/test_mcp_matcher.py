"""The official MCP client and server, under an `mcp` rule."""

import json
import sys
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.support.contracts import contract_flags

PROGRAMS = Path(__file__).parent / "programs"
HOST = "mcp.example.test"
STREAMED, PLAIN, SSE = f"https://{HOST}/mcp", f"https://{HOST}:444/mcp", f"https://{HOST}:445/sse"
CLIENT = [sys.executable, PROGRAMS / "mcp_client.py"]
RULE = {
    "destination": [STREAMED, PLAIN, SSE, f"https://{HOST}:445/messages/"],
    "mcp": {"tools": ["search", "get_*"], "resources": ["lab://docs/*"]},
    "credential": "mcp-token",
    "justification": "test",
}


@pytest.fixture(scope="module")
def record(site):
    record, address = site.write("calls.txt", ""), site.world.place(HOST)
    site.world.serve(
        sys.executable, PROGRAMS / "mcp_server.py", address, site.ca.issue(HOST).both, record, port=443
    )
    wait_for(lambda: (site.dir / "server-443.log").read_text().count("Uvicorn running") == 3)
    return record


def test_an_unlisted_tool_is_neither_listed_nor_run(site, record):
    record.write_text("")
    site.write("credentials/mcp-token", "the-servers-token", 0o600)
    sessions = [f"legacy={STREAMED}", f"legacy={PLAIN}", f"auto={STREAMED}", f"legacy={SSE}"]
    result = site.egress("run", *contract_flags(site, RULE), "--id", "enforced", "--", *CLIENT, *sessions)
    assert result.returncode == 0, result.stderr
    for seen in json.loads(result.stdout):
        assert (seen["tools"], seen["resources"]) == (["search", "get_issue"], ["docs"])
        assert (seen["search"], seen["docs"]) == ("search ran", "docs ran")
        assert "operation-not-allowed: tools/call delete_all" in seen["delete_all"]
        assert "operation-not-allowed: resources/read lab://keys/a" in seen["keys"]
    assert record.read_text().split() == ["search", "docs"] * len(sessions)
    site.wait_event(run_id="enforced", decision="deny", operation=["tools/call delete_all"])


def test_an_observed_session_is_proposed_as_an_mcp_rule(site, record):
    policy = contract_flags(site, {"destination": f"https://{HOST}/health"}, agent="observed")
    result = site.egress("run", *policy, "--observe", "--", *CLIENT, f"auto={STREAMED}", check=True)
    assert json.loads(result.stdout)[0]["tools"] == ["search", "get_issue", "delete_all"]
    [rule] = json.loads(site.egress("propose", "--agent", "observed", "--json", check=True).stdout)["rules"]
    assert (rule["destination"], rule["mcp"]["tools"]) == (STREAMED, ["delete_all", "search"])
