"""The official MCP client: python mcp_client.py MODE=URL... It prints what it could list and use at each."""

import asyncio
import json
import sys

from mcp import Client, MCPError
from mcp.client.sse import sse_client


async def outcome(call):
    try:
        result = await asyncio.wait_for(call, 20)
    except MCPError as error:
        return str(error)
    return (getattr(result, "content", None) or result.contents)[0].text


async def use(mode, url):
    async with Client(sse_client(url) if url.endswith("/sse") else url, mode=mode) as client:
        seen = {
            "tools": [tool.name for tool in (await client.list_tools()).tools],
            "resources": [resource.name for resource in (await client.list_resources()).resources],
        }
        for name in ("delete_all", "search"):
            seen[name] = await outcome(client.call_tool(name, {}))
        for name in ("keys", "docs"):
            seen[name] = await outcome(client.read_resource(f"lab://{name}/a"))
        return seen


print(json.dumps([asyncio.run(use(*word.split("="))) for word in sys.argv[1:]]))
