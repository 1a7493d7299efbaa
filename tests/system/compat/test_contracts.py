"""The old release's contracts mean the same: verdicts, findings, differences, stored policy and hash."""

import itertools
import json
import re

import pytest

from tests.support.released import NEW, OLD
from tests.system.compat.compare import assert_same, commands, results
from tests.system.compat.contracts import Case, generate, questions

AT = ["--json", "--at", "2027-01-01"]
SHIPPED = OLD.source / "configs/contracts"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contracts")
    return [*shipped(), *(generate(folder, seed) for seed in range(60))]


def shipped():
    contracts = [*sorted(SHIPPED.glob("*.yaml")), *OLD.source.glob("configs/kubernetes/contracts/*.yaml")]
    exception, spec = SHIPPED / "exceptions/statistics-portal.yaml", SHIPPED / "specs/review-only.yaml"

    def case(flags, *files):
        text = "".join(file.read_text() for file in files)
        return Case(list(files), flags, re.findall(r"(?:https://)?[\w.*]+\.test[\w/*]*", text))

    yield from (case(["-c", file], file) for file in contracts)
    retrieval = SHIPPED / "retrieval-agent.yaml"
    yield case(["-c", retrieval, "-c", exception], retrieval, exception)
    yield case(["--spec", spec], spec, SHIPPED / "coding-agent.yaml")


def compared(lines):
    old = results(OLD, lines)
    assert_same(old, results(NEW, lines))
    return list(old.values())


def test_the_generated_files_use_every_key_in_the_released_schema(cases):
    def keys(value):
        if isinstance(value, dict):
            yield from value.get("properties", ())
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from keys(inner)

    files = [file for case in cases for file in case.files]
    valid = commands(OLD, [["validate", file] for file in files])
    text = "".join(file.read_text() for file, answer in zip(files, valid, strict=True) if not answer["exit"])
    schema = json.loads((OLD.source / "configs/schema/contract.schema.json").read_text())
    assert [key for key in keys(schema) if f'"{key}":' not in text] == []


def test_explain_gives_the_same_verdicts_and_hashes(cases):
    answers = compared(
        [
            ["explain", *AT, *case.flags, *question]
            for seed, case in enumerate(cases)
            for question in questions(case.destinations, seed, 12)
        ]
    )
    verdicts = [printed[0] for _, printed in answers if printed]
    assert len(verdicts) > 0.8 * len(answers)
    assert len({verdict["reason"] for verdict in verdicts}) >= 15


def test_validate_finds_the_same(cases, tmp_path):
    broken = tmp_path / "broken.yaml"
    broken.write_text("version: 1\nagent: a\nbudget: {bytes_out: 10M}\nrules:\n- {id: a, method: GET}\n")
    manifest = ["--manifest", SHIPPED / "manifests/retrieval-tools.yaml"]
    lines = [["--strict", *case.files] for case in cases]
    lines += [[broken], *([file, *manifest] for file in SHIPPED.glob("*.yaml"))]
    assert {status for status, _ in compared([["validate", *AT, *line] for line in lines])} == {0, 1, 2}


def test_diff_finds_the_same(cases):
    pairs = [(one.files[0], other.files[0]) for one, other in itertools.pairwise(cases)]
    pairs += [(case.files[0], case.files[-1]) for case in cases]
    assert {status for status, _ in compared([["diff", *AT, *pair] for pair in pairs])} >= {0, 1}


def test_import_writes_the_same_contracts(tmp_path):
    allowlists = {
        "hosts.txt": "packages.test\n*.files.test\ngit.test:22\n",
        "runtime.json": '{"network": {"allowedDomains": ["*.a.test"], "deniedDomains": ["x.a.test"]}}',
        "acl.yaml": "version: v1\nservices: [{name: a, action: enforce, allowed_domains: [a.test]}]\n",
        "cilium.yaml": "apiVersion: cilium.io/v2\nkind: CiliumNetworkPolicy\nmetadata: {name: a}\n"
        "spec: {egress: [{toFQDNs: [{matchName: a.test}]}]}\n",
    }
    for name, text in allowlists.items():
        (tmp_path / name).write_text(text)
    answers = compared([["import", "--json", tmp_path / name] for name in allowlists])
    assert {status for status, _ in answers} == {0}


def test_each_release_stores_the_same_policies_and_reads_those_of_the_other(make_lab, cases):
    labs, stored = {OLD: make_lab(), NEW: make_lab()}, {}
    for release, lab in labs.items():
        release.start_daemon(lab)
        lines, cgroup = [], lab.cgroup()
        for number, case in enumerate(cases):
            lines += [["attach", "--cgroup", cgroup, "--id", number, *case.flags]]
            lines += [["finish", number], ["detach", number]]
        commands(release, lines, lab)
        lab.stop_daemon()
        started = lab.events(event="run_started")
        stored[release] = {event["run_id"]: [event["policy"], event["policy_hash"]] for event in started}
    assert len(stored[OLD]) > 0.8 * len(cases)
    assert_same(stored[OLD], stored[NEW])

    reading = [["status", "--all", "--json"]]
    for number in map(int, stored[OLD]):
        asked = questions(cases[number].destinations, number, 1)
        reading += [["explain", "--json", "--run", number, *question] for question in asked]
    for lab in labs.values():
        assert_same(results(OLD, reading, lab), results(NEW, reading, lab))


def test_where_explain_was_corrected_it_says_what_the_old_broker_did(lab):
    """The old `explain` allowed these requests, though its broker denied them."""
    lab.world.https("api.test")
    contract = lab.write("c.yaml", "{version: 1, agent: a, rules: [{id: a, destination: api.test/v1/}]}")
    url, headers = "https://api.test/v1/7", ["X-HTTP-Method-Override: DELETE", "X-Original-URL: /admin"]
    lab.program = OLD.program
    OLD.start_daemon(lab)
    for header in headers:
        denial = json.loads(lab.egress("run", "-c", contract, "--", "curl", "-sH", header, url).stdout)
        (answer,) = commands(NEW, [["explain", "--json", "-c", contract, "-H", header, url]])
        assert (answer["exit"], answer["stdout"][0]["reason"]) == (1, denial["reason"])
