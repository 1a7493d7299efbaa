"""Presets for models' APIs. Their budget is separate and large, so they allow inference and nothing else."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ebpf_egress.policy.credentials import credential_name
from ebpf_egress.policy.presets import model_schemas
from ebpf_egress.policy.presets.preset import (
    NETWORKS,
    Arguments,
    Parameter,
    Preset,
    RuleSet,
    Written,
    given,
    size,
    switch,
    url_of_one_host,
)

CLASS = "model-api"
_OPTIONS = {
    "uploads": "allow the Files API, under the run's ordinary budget",
    "server_tools": "allow tools that the provider runs: web search, web fetch, code execution and MCP",
    "remote_urls": "allow images and documents that the provider fetches from a URL",
}


@dataclass(frozen=True)
class _Api:
    name: str
    url: str
    inference: tuple[str, ...]
    files: str
    presented: Written
    """This says how an injected key is sent."""
    schema: Callable[..., Written]
    settings: tuple[str, ...] = ()
    """The client reads its organisation's settings from these paths."""

    def build(self, arguments: Arguments) -> RuleSet:
        name, digests, url = arguments.one("credential"), arguments.all("key_sha256"), arguments.one("url")
        if bool(name) == bool(digests):
            raise ValueError(
                'give either "credential", a key of the node, or "key_sha256", the digest of the agent\'s '
                "own; with any key, the agent could send data to another account"
            )
        credential = {"name": name, **self.presented} if name else {"own_sha256": digests}
        common = {"class": CLASS, "credential": credential, **given(networks=arguments.all("networks"))}
        options = {option: arguments.enabled(option) for option in _OPTIONS}
        # Two includes with other options must not define one payload class twice.
        payload = "-".join([self.name, *(option.replace("_", "-") for option in options if options[option])])
        rules: list[Written] = [
            {
                "id": f"{self.name}-inference",
                "destination": [url + path for path in self.inference],
                **common,
                "exact": True,
                "methods": ["POST"],
                "payload_class": payload,
                "budget": {"bytes_out": arguments.one("bytes_out"), "separate": True},
                "purpose": "ask the model",
            }
        ]
        if self.settings:
            reads: Written = {
                "id": f"{self.name}-settings",
                "destination": [url + path for path in self.settings],
            }
            reads |= {**common, "exact": True, "methods": ["GET"], "payload_class": "none"}
            rules.append(reads | {"purpose": "read the organisation's settings"})
        if options["uploads"]:
            files = {"id": f"{self.name}-files", "destination": url + self.files, **common}
            rules.append(files | {"methods": ["GET", "POST"], "purpose": "upload files for the model"})
        checks: Written = {"content_types": ["application/json"], "json_schema": self.schema(**options)}
        return RuleSet(rules, {payload: checks}, needs_justification=any(options.values()))

    def preset(self, summary: str, sources: tuple[str, ...], tried_with: str) -> Preset:
        parameters = (
            Parameter("credential", "the node's key for the API", credential_name, "model-key"),
            Parameter("key_sha256", "or the digest of the agent's own key", _digest, "0" * 64, repeats=True),
            Parameter("url", "the API, or a gateway to it", url_of_one_host, self.url, default=self.url),
            Parameter("bytes_out", "its own budget", size, "2GiB", default="1GiB"),
            *(
                Parameter(name, meaning, switch, "true", default="false")
                for name, meaning in _OPTIONS.items()
            ),
            NETWORKS,
        )
        return Preset(self.name, 1, summary, parameters, self.build, sources, tried_with)


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("expected the 64 hex digits of a SHA-256")
    return text.lower()


_ANTHROPIC = _Api(
    "anthropic",
    "https://api.anthropic.com",
    ("/v1/messages", "/v1/messages/count_tokens"),
    "/v1/files",
    {"header": "X-Api-Key", "env": ["ANTHROPIC_API_KEY"]},
    model_schemas.anthropic,
)
# Claude Code sends no telemetry and looks for no update while the second variable has any value.
_CLAUDE_CODE = replace(
    _ANTHROPIC,
    name="claude-code",
    settings=("/api/claude_code/policy_limits", "/api/claude_code/settings"),
    presented={
        "header": "X-Api-Key",
        "env": ["ANTHROPIC_API_KEY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"],
    },
)
_OPENAI = _Api(
    "openai",
    "https://api.openai.com/v1",
    ("/chat/completions", "/embeddings", "/responses", "/responses/compact", "/responses/input_tokens"),
    "/files",
    {"env": ["OPENAI_API_KEY"]},
    model_schemas.openai,
)
_CODEX = replace(
    _OPENAI,
    name="codex",
    inference=("/responses", "/responses/compact"),
    presented={"env": ["CODEX_API_KEY", "OPENAI_API_KEY"]},
)
_ANTHROPIC_SOURCE = "api.md and the request types in the repository anthropics/anthropic-sdk-python"
_OPENAI_SOURCE = "api.md and the request types in the repository openai/openai-python"

PRESETS = (
    _ANTHROPIC.preset(
        "call Anthropic's Messages API",
        (_ANTHROPIC_SOURCE,),
        "the Python and Node SDKs, against a stand-in API",
    ),
    _CLAUDE_CODE.preset(
        "run Claude Code with an API key",
        (_ANTHROPIC_SOURCE, "The requests that Claude Code makes in the lab"),
        "Claude Code, against a stand-in API",
    ),
    _OPENAI.preset(
        "call OpenAI's Responses, Chat Completions and Embeddings APIs",
        (_OPENAI_SOURCE,),
        "the Python SDK, against a stand-in API",
    ),
    _CODEX.preset(
        "run Codex with an API key",
        (_OPENAI_SOURCE, "The requests that Codex makes in the lab"),
        "Codex, against a stand-in API",
    ),
)
