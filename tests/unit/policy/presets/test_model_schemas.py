import pytest
from jsonschema import Draft202012Validator

from ebpf_egress.policy.presets.model_schemas import anthropic, openai

OPTIONS = ("uploads", "server_tools", "remote_urls")
URL = "https://elsewhere.test/?secret"


def said(*blocks, key="messages"):
    return {key: [{"role": "user", "content": list(blocks)}]}


def image(**source):
    return {"type": "image", "source": source}


ORDINARY = [
    (anthropic, {"messages": [{"role": "user", "content": URL}], "system": "Be brief.", "mcp_servers": []}),
    (anthropic, said(image(type="base64", data="AA=="), {"type": "search_result", "source": URL})),
    (anthropic, said({"type": "tool_use", "input": {"source": {"type": "url"}, "camelCase": 1}})),
    (anthropic, {"tools": [{"name": "web_fetch", "input_schema": {}}, {"type": "bash_20250124"}]}),
    (openai, said({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}})),
    (openai, {"input": URL, "tools": [{"type": "function", "parameters": {"properties": {"file_url": {}}}}]}),
    (openai, {"input": [[1, 2], [3]], "model": "embedder"}),
]
WAYS_OUT = [
    (anthropic, "remote_urls", said(image(type="url", url=URL))),
    (anthropic, "remote_urls", said({"type": "tool_result", "content": [image(type="url", url=URL)]})),
    (anthropic, "remote_urls", said(image(type="content", content=[image(type="url", url=URL)]))),
    (anthropic, "remote_urls", {"system": [image(type="url", url=URL)]}),
    (anthropic, "uploads", said(image(type="file", file_id="f"))),
    (anthropic, "server_tools", {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}),
    (anthropic, "server_tools", {"tools": [{"type": "a_tool_of_the_future"}]}),
    (anthropic, "server_tools", {"mcp_servers": [{"url": URL}]}),
    (anthropic, "server_tools", {"container": "c"}),
    (openai, "remote_urls", said({"type": "image_url", "image_url": {"url": URL}})),
    (openai, "remote_urls", said({"type": "input_image", "image_url": URL}, key="input")),
    (openai, "remote_urls", said({"type": "input_file", "file_url": URL}, key="input")),
    (openai, "remote_urls", {"input": [{"output": {"type": "computer_screenshot", "image_url": URL}}]}),
    (openai, "uploads", said({"type": "file", "file": {"file_id": "f"}})),
    (openai, "server_tools", {"tools": [{"type": "web_search"}]}),
    (
        openai,
        "server_tools",
        {"tools": [{"type": "namespace", "tools": [{"type": "mcp", "server_url": URL}]}]},
    ),
    (openai, "server_tools", {"input": [{"type": "tool_search_output", "tools": [{"type": "mcp"}]}]}),
    (openai, "server_tools", {"web_search_options": {}}),
    (openai, "server_tools", {"model": "small-search-preview"}),
    (openai, "server_tools", {"prompt": {"id": "stored"}}),
]


def permits(schema, body, *enabled):
    return Draft202012Validator(schema(**{option: option in enabled for option in OPTIONS})).is_valid(body)


@pytest.mark.parametrize(("schema", "body"), ORDINARY)
def test_ordinary_requests_pass(schema, body):
    assert permits(schema, body)


@pytest.mark.parametrize(("schema", "option", "body"), WAYS_OUT)
def test_a_way_out_passes_only_with_its_own_parameter(schema, option, body):
    assert permits(schema, body, option)
    assert not permits(schema, body, *(other for other in OPTIONS if other != option))


@pytest.mark.parametrize("schema", [anthropic, openai])
@pytest.mark.parametrize("body", [{"Tools": []}, {"tool\u017f": []}, {"tools": [{"TYPE": "web_search"}]}, []])
def test_a_key_that_a_server_might_fold_is_refused(schema, body):
    assert not permits(schema, body)
