"""What is decided from a pod's metadata and its CNI request alone."""

import pytest

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations.kubernetes import cni, objects
from ebpf_egress.integrations.kubernetes.journal import PodRun, PodRunJournal
from ebpf_egress.integrations.kubernetes.pods import JOB_INDEX, Pod, check_namespace

JOB = {"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "j1"}


def pod(annotations=None, owners=(), name="pod"):
    annotations = {"ebpf-egress/contract": "writer", **(annotations or {})}
    metadata = {"namespace": "team", "name": name, "uid": "p1", "ownerReferences": owners}
    return Pod.from_metadata(metadata | {"annotations": annotations})


@pytest.mark.parametrize(
    ("annotations", "owners", "task", "owner"),
    [
        ({}, [], None, "p1"),
        ({}, [JOB | {"apiVersion": "apps/v1", "kind": "ReplicaSet"}], None, "p1"),
        ({}, [JOB], "job/j1", "j1"),
        ({JOB_INDEX: "3"}, [JOB], "job/j1/3", "j1"),
        ({"ebpf-egress/task": " books ", JOB_INDEX: "3"}, [JOB], "books", None),
    ],
)
def test_task_and_owner(annotations, owners, task, owner):
    found = pod(annotations, owners)
    assert (found.task, found.run_owner and found.run_owner["uid"]) == (task, owner)


def test_an_identity_must_be_listed_like_a_contract():
    asking = pod({"ebpf-egress/identity": "team:red"})
    check_namespace(asking, {"ebpf-egress/contracts": "reader,\nwri*", "ebpf-egress/identities": "team:*"})
    for identities in ("", "team:", "team:redder", "user:*"):
        with pytest.raises(InvalidInput, match='identity "team:red" is not listed'):
            check_namespace(asking, {"ebpf-egress/contracts": "*", "ebpf-egress/identities": identities})


@pytest.mark.parametrize("name", ["p", "web.v1.2", "a" * 51 + "-" + "b" * 200])
def test_names_stay_valid_and_distinct_down_a_chain(name):
    run = objects.new_run(objects.first_name(pod(name=name)), pod(name=name), "node", None)
    names = set()
    for _ in range(20):
        names.add(run["metadata"]["name"])
        run = objects.successor(run, objects.next_name(run))
    assert len(names) == 20 and all(map(objects.NAME.fullmatch, names))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([], "cannot read"),
        (["2", "ADD", "c", "", "{}"], "version 2"),
        (["1", "ADD", "c", "K8S_POD_NAMESPACE=a;K8S_POD_NAME=b", "{}"], "did not pass 'K8S_POD_UID'"),
        (["1", "ADD", "c", "K8S_POD_NAMESPACE=a;K8S_POD_NAME=b;K8S_POD_UID=c", "[]"], "cannot read"),
    ],
)
def test_a_bad_request_is_named(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        cni.parse("".join(f"{field}\0" for field in fields).encode(), 1)


def test_a_journal_of_a_later_release_is_refused_and_kept(tmp_path):
    entry = PodRun("r", objects.new_run("r", pod(), "node", None), "container", 0, 1.0)
    PodRunJournal(str(tmp_path)).put(entry)
    assert PodRunJournal(str(tmp_path)).entries() == [entry]
    path = tmp_path / "runs/r.json"
    path.write_text(later := path.read_text().replace('"v": 1', '"v": 2'))
    with pytest.raises(EgressError, match=r"r\.json has format 2"):
        PodRunJournal(str(tmp_path))
    assert path.read_text() == later
