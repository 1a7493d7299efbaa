"""An orchestrator starts a family through the client or annotations, and an operator sees it whole."""

import json
import sys

import pytest

from tests.support.contracts import allow, contract_flags, write_contract
from tests.support.runc import Container
from tests.support.sandboxes import InCgroup
from tests.system.budgets.helpers import POSTS, ending, new_name, new_sink, open_run, post

ORCHESTRATOR = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from ebpf_egress import client

contract, url, folder = sys.argv[1:]
parent = client.open(contracts=contract, identity="user:ann", max_names=5)["id"]

def upload(size, **more):
    curl = ["curl", "-sS", "-H", "Content-Type: text/plain", "--data-binary", "@-", url]
    return client.run(curl, within=parent, user="nobody", input=b"x" * size, capture_output=True, **more)

with ThreadPoolExecutor() as pool:
    results = list(pool.map(upload, [1000, 2000]))
results.append(upload(3000, max_bytes=1000))
results.append(client.run(["sh", "-c", "echo $PWD $WORD; exit 3"], within=parent, user="nobody", cwd=folder,
                          env={"WORD": "a b", "PATH": "/usr/bin:/bin"}, capture_output=True))
refusals = []
for wrong in ({"within": "no-such"}, {"within": parent, "max_bytes": "1TiB"}, {"whithin": parent}):
    try:
        client.run(["true"], **wrong)
    except Exception as error:
        refusals.append(type(error).__name__)
seen = [[r["state"], r["returncode"], r["stdout"].decode(), r["within"] == parent] for r in results]
print(json.dumps([seen, refusals, client.finish(parent)]))
"""


def test_the_client_opens_a_run_and_runs_commands_within_it(site):
    origin = site.world.https(host := new_name())
    contract = write_contract(site, {"destination": host, **POSTS})
    workspace = site.write(
        "workspace/ebpf_egress.py", "raise SystemExit('imported from the workspace')"
    ).parent
    done = site.run(sys.executable, "-c", ORCHESTRATOR, contract, f"https://{host}/", workspace)
    assert done.returncode == 0, done.stderr
    seen, refusals, parent = json.loads(done.stdout)
    assert seen[:2] == [["completed", 0, "ok\n", True]] * 2
    assert (seen[2][:2], seen[3]) == (["budget_exhausted", 123], ["completed", 3, f"{workspace} a b\n", True])
    assert refusals == ["UnknownRun", "InvalidInput", "TypeError"]
    assert (origin.received, parent["state"], parent["budget"]["names"]) == (
        3000,
        "completed",
        {"used": 1, "limit": 5},
    )


def test_status_reconcile_and_report_show_the_family_with_its_shares(site):
    site.world.http(host := new_name())
    rule = {"id": "notes", "class": "web", "destination": f"http://{host}", "budget": {"requests": 5}}
    budget = {"per": "task", "bytes_out": "10KiB", "classes": {"web": {"destinations": 2}}}
    open_run(site, *contract_flags(site, rule, budget=budget), "--task", "shown", "--id", "top")
    open_run(site, "--within", "top", "--id", "middle")
    leaf, last = InCgroup(site, "--within", "middle", id="leaf"), InCgroup(site, "--within", "top", id="last")
    assert [post(agent, f"http://{host}/", 4200) for agent in (leaf, last)] == [200, 200]
    assert leaf.attempt("resolve", "unlisted.example.test") == "unresolved"
    for words in (["status"], ["status", "top"]):
        lines = site.egress(*words, check=True).stdout.splitlines()
        drawn = [line.split()[: 2 if line.startswith("| `") else 1] for line in lines if line.strip()]
        runs = [" ".join(first) for first in drawn if first[-1].endswith(("top", "middle", "leaf", "last"))]
        assert runs == ["top", "|-middle", "| `-leaf", "`-last"], lines
        assert any("rule notes" in line and "requests 2 of 5" in line for line in lines)
        assert any("class web" in line and "1 of 2" in line for line in lines)
    assert any(line.startswith("shown") and "of 10 KiB" in line for line in lines)
    assert "task" in site.wait_event(event="alert", kind="budget", run_id="top")["message"]

    site.egress("finish", "top", check=True)
    site.wait_event(event="reconciled", run_id="top")
    for words in (["reconcile"], ["report"], ["report", "--format", "markdown"]):
        shown = site.egress(*words, "top", check=True).stdout.replace("\\", "")
        assert [word for word in ("middle", "leaf", "last", host, "unlisted") if word not in shown] == [], (
            words
        )
    proposed = site.write(
        "proposed.yaml", site.egress("propose", "--agent", "tester", "--run", "top", check=True).stdout
    )
    assert "per: task" in proposed.read_text()
    proposed = json.loads(
        site.egress("propose", "--agent", "tester", "--run", "leaf", "--json", check=True).stdout
    )
    assert (proposed["budget"]["classes"], proposed["rules"][0]["budget"]) == (
        budget["classes"],
        rule["budget"],
    )
    explained = site.egress("explain", "--run", "leaf", f"http://{host}/", check=True).stdout
    assert "the rule has a share of 5 requests, the class web has a share of 2 destinations" in explained
    assert [alert["run_id"] for alert in site.events(event="alert", kind="budget")].count("top") == 1


def test_a_container_names_its_parent_by_annotation(site):
    sink = new_sink(site)
    parent = open_run(site, *allow(sink.url), "--max-bytes", "5000")
    script = f"for size in 3000 3000; do head -c $size /dev/zero > /dev/tcp/{sink.name}/9000; done; sleep 60"
    box = Container(site, "bash", "-c", script, annotations={"ebpf-egress/within": parent}, wrapped=True)
    box.start()
    assert ending(site, parent) == ("budget_exhausted", "bytes_out")
    sink.settle()
    assert 3000 <= sink.received <= 5000
    assert site.status(parent)["descendants"][0]["sandbox"] == {"container": box.id}


@pytest.mark.parametrize("image", ["plain", "names the parent", "unknown"])
def test_an_images_own_annotation_cannot_name_a_parent(site, image):
    """The bundle is where Podman keeps one, beside its lists of containers and images."""
    sink = new_sink(site)
    parent = open_run(site, *allow(sink.url))
    annotations = {"ebpf-egress/within": parent}
    box = Container(site, annotations=annotations | {"io.container.manager": "libpod"})
    assert box.create() == 0
    store = f"store-{box.id}"
    bundle = site.write(
        f"{store}/overlay-containers/{box.id}/userdata/config.json", json.dumps(box.spec)
    ).parent
    site.write(f"{store}/overlay-containers/containers.json", json.dumps([{"id": box.id, "image": "ab12"}]))
    if image != "unknown":
        manifest = {"schemaVersion": 2, "annotations": annotations if image != "plain" else {}}
        site.write(f"{store}/overlay-images/ab12/manifest", json.dumps(manifest))
    state = {"id": box.id, "pid": box.pid, "bundle": str(bundle), "status": "creating"}
    hook = site.run(*box.hook, input=json.dumps(state))
    expected = {
        "plain": "",
        "names the parent": "an image cannot name a parent",
        "unknown": "cannot tell whether",
    }
    assert expected[image] in hook.stderr
    assert (
        (hook.returncode == 0)
        == bool(site.events(event="child_started", run_id=parent))
        == (image == "plain")
    )
