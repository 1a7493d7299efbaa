"""The commands of docs/getting-started.md, with the real Claude Code.

With PICTURE=docs/getting-started.svg in the environment, it also redraws the README's picture of them.
"""

import json
import os
import re
import sys

from ebpf_egress.lab import Reply, wait_for
from tests.support.model_api import ANSWER, ModelApi
from tests.support.paths import REPOSITORY
from tests.support.real_clients import CLAUDE
from tests.support.transcript import draw

KEY = "the-real-key-of-the-node"
BLOCKS = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/getting-started.md").read_text(), re.DOTALL)


def test_the_page_leads_from_a_key_to_a_report(lab, world):
    model = ModelApi(key=KEY, shell="curl -sS https://docs.example.test/guide; printenv ANTHROPIC_API_KEY")
    world.https("api.anthropic.com", app=model)
    docs = world.https("docs.example.test", app=lambda _: Reply(b"the text of the guide"))
    project = lab.write("app/requirements.txt", "-i https://index.example.test/simple/\n").parent
    lab.run(
        "sh",
        "-c",
        "git init -q && git remote add origin https://github.com/acme/app",
        cwd=project,
        check=True,
    )
    path = f"{os.path.dirname(sys.executable)}:{CLAUDE.parent}:{os.environ['PATH']}"
    terminal = {"cwd": project, "env": {"PATH": path, "ANTHROPIC_API_KEY": KEY}}

    def typed(block):
        return "sh", "-ec", f'sudo() {{ "$@"; }}\n{block}'

    transcript = []

    def enter(block):
        transcript.append((block, lab.run(*typed(block), check=True, **terminal).stdout))
        return transcript[-1][1]

    store_key, write_contract, run, list_pending, approve, review = BLOCKS
    enter(store_key)
    assert "0 errors, 0 warnings" in enter(write_contract)
    agent = lab.popen(*typed(run), **terminal)
    agent.stdin.close()
    transcript.append((run.strip() + " &", ""))
    lab.wait_event(event="held", timeout=90)
    [held] = wait_for(lambda: json.loads(lab.egress("pending", "--json").stdout)["pending"], "the hold")
    assert held["id"] in enter(list_pending) and docs.connections == []
    enter(approve.replace(" ID ", f" {held['id']} "))
    answer = agent.stdout.read()
    assert (answer.strip(), agent.wait(60)) == (ANSWER, 0)
    transcript.append(("", answer))

    shown_to_the_model = json.dumps(model.calls[-1])
    assert "the text of the guide" in shown_to_the_model and KEY not in shown_to_the_model
    enter(review)
    report = (project / "report.html").read_text()
    assert "docs.example.test" in report and "OPS-4821" in report
    if picture := os.environ.get("PICTURE"):
        draw(transcript[1:], REPOSITORY / picture)
