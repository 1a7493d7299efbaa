"""These are command lines for the real clients that `make test` installs.

    lab.egress("run", "--allow", host, "--", *model_turn("claude", f"https://{host}"))

They run as root, because the checkout may lie in a private home. Python's `openai`, `anthropic`, `boto3` and
`mcp` are imported by `sys.executable`, and `git lfs` is on the PATH.
"""

import sys

from uv import find_uv_bin

from tests.support.paths import REPOSITORY

NODE_MODULES = REPOSITORY / ".cache/clients/node_modules"
CLAUDE = NODE_MODULES / ".bin/claude"
UV = find_uv_bin()

_ANTHROPIC = """
import anthropic, sys
call = {"model": "mock", "max_tokens": 64, "messages": [{"role": "user", "content": sys.argv[1]}]}
with anthropic.Anthropic().messages.stream(**call) as stream:
    print(stream.get_final_text())
"""
_OPENAI = """
import openai, sys
call = {"model": "mock", "messages": [{"role": "user", "content": sys.argv[1]}], "stream": True}
print("".join(c.choices[0].delta.content or "" for c in openai.OpenAI().chat.completions.create(**call)))
"""
_ANTHROPIC_NODE = """
const { Anthropic } = require("@anthropic-ai/sdk");
const call = { model: "mock", max_tokens: 64, messages: [{ role: "user", content: process.argv[1] }] };
new Anthropic().messages.stream(call).finalText().then(console.log);
"""
MODEL_CLIENTS = {
    "anthropic": [sys.executable, "-c", _ANTHROPIC],
    "openai": [sys.executable, "-c", _OPENAI],
    "anthropic-node": [f"NODE_PATH={NODE_MODULES}", "node", "-e", _ANTHROPIC_NODE],
    "claude": ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1", CLAUDE, "--allowedTools=Bash", "--print"],
}


def model_turn(client, url, *, prompt="Say hello.", key="placeholder"):
    """Return a command that asks the `ModelApi` at `url` for one streamed turn, and prints the answer.

    With `key=None`, the key is left to the command's environment. Claude Code keeps its state in HOME.
    """
    variables = [f"ANTHROPIC_BASE_URL={url}", f"OPENAI_BASE_URL={url}/v1"]
    if key:
        variables += [f"ANTHROPIC_API_KEY={key}", f"OPENAI_API_KEY={key}"]
    return ["env", *variables, *MODEL_CLIENTS[client], prompt]
