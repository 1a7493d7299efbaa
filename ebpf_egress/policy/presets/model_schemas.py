"""JSON Schemas that keep a model's API from being a way out.

A model's provider can be asked to fetch a URL, to search the web or to call another server. The request
would then reach a host that the contract does not allow, and under a budget that is large.
"""

from ebpf_egress.policy.presets.preset import Written

# Some servers read a key in any letter case, so one that is not plain could hide from these checks.
_PLAIN_KEYS: Written = {"not": {"pattern": "[^a-z0-9_]"}}
_ANTHROPIC_CLIENT_TOOLS = (
    "^(custom$|(bash|text_editor|computer|memory|tool_search_tool_[a-z0-9]+)(_[0-9]+)?$)"
)
_OPENAI_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch", "tool_search")


def anthropic(*, uploads: bool, server_tools: bool, remote_urls: bool) -> Written:
    sources = ["base64", "text", "content", *["file"] * uploads, *["url"] * remote_urls]
    source = _object({"type": {"enum": sources}, "content": _each("block")}) | {"required": ["type"]}
    # A tool's input is the agent's own data, and is only shown to the model.
    block = _object({"source": {"if": {"type": "object"}, "then": source}, "content": _each("block")})
    request: Written = {"messages": _each("block"), "system": _each("block")}
    if not server_tools:
        tool = _object({"type": {"pattern": _ANTHROPIC_CLIENT_TOOLS}})
        request |= {"tools": {"type": "array", "items": tool}, "mcp_servers": {"maxItems": 0}}
        request |= {"container": {"type": "null"}}
    return {"type": "object", **_object(request), "$defs": {"block": block, "blocks": _one_or_list("block")}}


def openai(*, uploads: bool, server_tools: bool, remote_urls: bool) -> Written:
    item: Written = {"content": _each("item"), "output": _each("item"), "file": _each("item")}
    request: Written = {"messages": _each("item"), "input": _each("item")}
    tool: Written = {}
    if not uploads:
        item["file_id"] = {"type": "null"}
    if not remote_urls:
        inline = {"pattern": "^data:"}
        item |= {"image_url": inline | _object({"url": inline}), "file_url": {"type": "null"}}
    if not server_tools:
        tool = _object({"type": {"enum": list(_OPENAI_CLIENT_TOOLS)}, "tools": _each("tool")})
        item["tools"] = request["tools"] = _each("tool")
        # A stored prompt brings its own tools, and these models search without being given one.
        request |= {"web_search_options": {"type": "null"}, "prompt": {"type": "null"}}
        request["model"] = {"not": {"pattern": "[Ss][Ee][Aa][Rr][Cc][Hh]"}}
    definitions = {"item": _object(item), "items": _one_or_list("item")}
    definitions |= {"tool": tool, "tools": _one_or_list("tool")}
    return {"type": "object", **_object(request), "$defs": definitions}


def _object(properties: Written) -> Written:
    return {"propertyNames": _PLAIN_KEYS, "properties": properties}


def _each(name: str) -> Written:
    return {"$ref": f"#/$defs/{name}s"}


def _one_or_list(name: str) -> Written:
    return {"$ref": f"#/$defs/{name}", "items": {"$ref": f"#/$defs/{name}"}}
