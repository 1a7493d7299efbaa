"""Containers opt in by annotation, under the hook and under the runtime, with real runc."""

import json
import re
import subprocess

import pytest

from ebpf_egress.lab.host import wait_for
from tests.support.paths import REPOSITORY
from tests.support.runc import Container

CONTRACT = """\
    version: 1
    agent: intake
    budget: {bytes_out: 1MiB}
    rules:
      - {id: api, destination: "https://api.test/v1/"}
      - {id: files, destination: files.test}
"""
OPT_IN = {"ebpf-egress/contract": "intake"}
PODMAN_HOOK = json.loads((REPOSITORY / "configs/podman/ebpf-egress.json").read_text())


@pytest.fixture(autouse=True)
def contract(lab):
    lab.write("contracts/intake.yaml", CONTRACT)


def by_hook(lab, *command, **options):
    """Filter the configuration and leave the second stage to the runtime, as Podman does with our file."""
    box = Container(lab, *command, **options)
    if any(
        re.search(key, name) for key in PODMAN_HOOK["when"]["annotations"] for name in box.spec["annotations"]
    ):
        filtered = lab.run(*box.hook, input=json.dumps(box.spec))
        if filtered.returncode:
            return box, filtered.stderr
        box.spec = json.loads(filtered.stdout)
        box.spec["hooks"] = {"createRuntime": [{"path": box.hook[0], "args": box.hook}]}
    return box, _start(box)


def by_runtime(lab, *command, **options):
    box = Container(lab, *command, wrapped=True, **options)
    return box, _start(box)


def _start(box):
    """Return the refusal that an engine would show, if there is one."""
    if box.create() or box.runtime("start").returncode:
        return json.loads(box.log.read_text().splitlines()[-1])["msg"]
    return None


@pytest.fixture(params=[by_hook, by_runtime])
def launch(request):
    return request.param


def printed(box):
    wait_for(lambda: box.status == "stopped", "the container to exit")
    return box.output


def run_of(lab, box):
    (run,) = [run for run in lab.status()["runs"] if run["sandbox"]["container"] == box.id]
    return run


def test_the_first_instruction_is_enforced_and_other_containers_are_untouched(node, world, launch):
    unlisted = world.http(None)
    witness = world.witness()
    connect = ("curl", "-sS", "-m", "10", f"http://{unlisted.address}/")

    box, refusal = launch(node, *connect, annotations=OPT_IN)
    assert refusal is None
    assert "curl: (7)" in printed(box)
    assert witness.packets(unlisted.address) == []
    node.wait_event(run_id=run_of(node, box)["id"], decision="deny", ip=unlisted.address)

    other, _ = launch(node, *connect)
    assert printed(other) == "ok\n"
    assert len(node.status()["runs"]) == 1


def test_the_container_trusts_the_ca_and_knows_its_run(node, world, launch):
    api = world.https("api.test")
    script = """
        curl -sS https://api.test/v1/a
        env -i curl -sS https://api.test/v1/b
        curl -sS -d x https://api.test/v1/c; echo
        echo $EBPF_EGRESS_RUN_ID $EBPF_EGRESS_BROKER
        echo x 2>/dev/null >>$SSL_CERT_FILE || echo read-only
    """
    box, _ = launch(node, "sh", "-c", script, annotations=OPT_IN)
    first, second, denial, *_, names, bundle = printed(box).splitlines()
    assert (first, second, bundle) == ("ok", "ok", "read-only")
    assert json.loads(denial)["reason"] == "method-not-allowed"
    assert names == f"{run_of(node, box)['id']} http://192.0.0.8"
    assert [request.path for request in api.requests] == ["/v1/a", "/v1/b"]


def test_annotations_narrow_the_run_and_it_completes_with_the_container(node, world, launch):
    world.https("api.test"), world.https("files.test")
    flags = {"id": "job-7", "identity": "user:alice", "reach": "files", "max-bytes": "64KiB"}
    box, _ = launch(node, annotations=OPT_IN | {f"ebpf-egress/{key}": value for key, value in flags.items()})
    assert box.run("curl", "-sS", "https://files.test").stdout == "ok\n"
    assert box.run("curl", "-sS", "https://api.test/v1/").returncode == 6
    run = node.status("job-7")
    assert (run["identity"], run["budget"]["bytes_out"]["limit"]) == ("user:alice", 65536)
    box.close()
    assert node.wait_event(run_id="job-7", event="run_ended")["state"] == "completed"


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"ebpf-egress/contract": "absent"}, "unknown contract"),
        ({"ebpf-egress/contrat": "intake"}, "did you mean"),
        (OPT_IN | {"ebpf-egress/max-bytes": "1GiB"}, "more than"),
    ],
)
def test_a_container_with_a_bad_policy_does_not_start(node, launch, annotations, cause):
    _, refusal = launch(node, "touch", node.scratch / "ran", annotations=annotations)
    assert cause in refusal
    assert not (node.scratch / "ran").exists()
    assert node.status()["runs"] == []


def test_with_the_agent_down_only_the_annotated_container_is_refused(lab, launch):
    _, refusal = launch(lab, "touch", lab.scratch / "ran", annotations=OPT_IN)
    assert "daemon" in refusal
    other, _ = launch(lab, "echo", "ran")
    assert printed(other) == "ran\n"
    assert not (lab.scratch / "ran").exists()
    assert lab.daemon_pid() is None


def test_a_container_is_not_started_if_the_agent_dies_after_it_was_created(node):
    box = Container(node, annotations=OPT_IN, wrapped=True)
    assert box.create() == 0
    node.kill_daemon()
    assert box.runtime("start").returncode == 1
    assert box.status == "created"


def test_on_the_nodes_network_packet_sockets_are_refused_and_the_rest_enforced(node, world, launch):
    _, refusal = launch(node, annotations=OPT_IN, guest=node, capabilities=["NET_RAW"])
    assert "--cap-drop" in refusal
    unlisted = world.http(None)
    world.https("files.test")
    box, _ = launch(node, annotations=OPT_IN, guest=node)
    assert box.run("curl", "-sS", "https://files.test").stdout == "ok\n"
    assert box.run("curl", unlisted.address).returncode == 7
    assert node.run("curl", "-sS", unlisted.address).stdout == "ok\n"


def test_the_hook_refuses_packet_sockets_on_a_network_that_is_yet_to_come(node):
    box = Container(node, annotations=OPT_IN, capabilities=["NET_RAW"])
    del box.spec["linux"]["namespaces"][-1]["path"]
    box.spec["hooks"] = {"createRuntime": [{"path": box.hook[0], "args": box.hook}]}
    assert "no link yet" in _start(box)


def test_the_runtime_attaches_to_a_link_that_is_made_after_create(node, world):
    """Docker 28 sets the network up between `create` and `start`."""
    box = Container(node, annotations=OPT_IN, capabilities=["NET_RAW"], wrapped=True)
    del box.spec["linux"]["namespaces"][-1]["path"]
    assert box.create() == 0
    world.https("files.test")
    box.guest.run("ip", "link", "set", "eth0", "netns", box.pid, check=True)
    steps = f"""link set eth0 up
        address add {box.guest.address}/25 dev eth0
        route add default via {box.guest.gateway}"""
    node.run("nsenter", "-t", box.pid, "-n", "ip", "-batch", "-", input=steps, check=True)
    box.runtime("start", check=True)
    assert box.run("curl", "-sS", "https://files.test").stdout == "ok\n"
    assert run_of(node, box)["hook"] == "container"


def test_a_runtime_entry_can_name_the_contract_and_exec_gets_the_variables(node):
    box, _ = by_runtime(node, options=["--contract", "intake"])
    process = node.write("process.json", json.dumps(box.spec["process"] | {"args": ["env"]}))
    variables = box.runtime("exec", "--process", process).stdout.splitlines()
    assert f"EBPF_EGRESS_RUN_ID={run_of(node, box)['id']}" in variables
    assert "SSL_CERT_FILE=/run/ebpf-egress/bundle.pem" in variables


def test_a_restart_does_not_refill_a_budget_that_ran_out(node, world):
    world.https("files.test")
    upload = "head -c 2000000 /dev/zero | curl -sS --data-binary @- https://files.test"
    box, _ = by_runtime(node, "sh", "-c", upload, annotations=OPT_IN)
    assert node.wait_event(event="run_ended")["state"] == "budget_exhausted"
    printed(box)
    box.runtime("delete", check=True)
    assert "reauthorize" in _start(box)


def test_the_runtime_refuses_to_create_and_start_in_one_step(node):
    box = Container(node, "touch", node.scratch / "ran", annotations=OPT_IN, wrapped=True)
    assert box.create("run") == 1
    assert 'use "create", then "start"' in box.output
    assert not (node.scratch / "ran").exists()


@pytest.mark.parametrize("given", ["", "[]", "{}", '{"id": "x", "pid": 1, "bundle": "/absent"}'])
def test_the_hook_names_what_is_wrong_with_its_input(lab, given):
    done = lab.egress("oci", "hook", input=given, stdout=subprocess.DEVNULL)
    assert done.returncode == 2
    assert re.fullmatch(r".*(standard input|/absent/config\.json).*\n", done.stderr)
