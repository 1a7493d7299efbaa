"""The official MCP server: python mcp_server.py ADDRESS CERTIFICATE RECORD

It has streamed answers on port 443, JSON on 444 and the older SSE on 445. Each call goes in RECORD.
"""

import asyncio
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer

address, certificate, record = sys.argv[1:]


def new_server():
    server = MCPServer("lab")

    def note(name):
        with open(record, "a") as file:
            print(name, file=file)
        return f"{name} ran"

    def reader(name):
        return lambda: note(name)

    for name in ("search", "get_issue", "delete_all"):
        server.add_tool(lambda text="", name=name: note(name), name=name)
    for name in ("docs", "keys"):
        server.resource(f"lab://{name}/a", name=name)(reader(name))
    return server


async def serve():
    apps = {
        445: new_server().sse_app(host=address),
        444: new_server().streamable_http_app(host=address, json_response=True),
        443: new_server().streamable_http_app(host=address),
    }
    configs = [uvicorn.Config(app, address, port, ssl_certfile=certificate) for port, app in apps.items()]
    await asyncio.gather(*(uvicorn.Server(config).serve() for config in configs))


asyncio.run(serve())
