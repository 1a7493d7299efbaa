"""The real SDKs under the models' presets, against a stand-in API at the vendors' names."""

import json
from hashlib import sha256

import pytest

from tests.support.model_api import ANSWER, ModelApi
from tests.support.real_clients import MODEL_CLIENTS

KEY = "the-real-key-of-the-node"
MESSAGES = "https://api.anthropic.com/v1/messages"


@pytest.fixture(scope="module")
def origins(site):
    site.write("credentials/model-key", KEY, 0o600)
    return [site.world.https(host, app=ModelApi(key=KEY)) for host in ("api.anthropic.com", "api.openai.com")]


@pytest.mark.parametrize(
    ("preset", "client"), [("anthropic", "anthropic"), ("anthropic", "anthropic-node"), ("openai", "openai")]
)
def test_an_sdk_works_with_no_key_and_outside_the_runs_budget(site, origins, preset, client):
    flags = ("--preset", f"{preset},credential=model-key", "--max-bytes", "200", "--id", client)
    result = site.egress("run", *flags, "--", "env", *MODEL_CLIENTS[client], "Say hello. " * 100)
    assert result.stdout.strip() == ANSWER, result.stderr
    assert site.events(run_id=client, decision="deny") == []


def test_a_models_preset_is_no_way_out(site, origins):
    def status(url, body, key=KEY):
        preset = f"anthropic,key_sha256={sha256(KEY.encode()).hexdigest()}"
        curl = (
            "curl",
            "-s",
            "-o/dev/null",
            "-w%{http_code}",
            f"-Hx-api-key: {key}",
            "--json",
            json.dumps(body),
        )
        return site.egress("run", "--preset", preset, "--", *curl, url).stdout

    turn = {"model": "mock", "messages": [{"role": "user", "content": "hello"}]}
    remote = {"type": "image", "source": {"type": "url", "url": "https://elsewhere.test/?secret"}}
    assert status(MESSAGES, turn) == "200"
    seen = len(origins[0].requests)
    refusals = [
        status(MESSAGES, turn, key="the-key-of-another-account"),
        status(MESSAGES, turn | {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}),
        status(MESSAGES, turn | {"messages": [{"role": "user", "content": [remote]}]}),
        status(f"{MESSAGES}/batches", turn),
        status("https://api.anthropic.com/v1/files", turn),
    ]
    assert (set(refusals), len(origins[0].requests)) == ({"403"}, seen)
