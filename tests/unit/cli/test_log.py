import argparse
import json

import msgspec
import pytest

from ebpf_egress.cli.log import configure_log, log_command
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import Charge, DaemonRecovered, Process
from tests.support.events import decision, ended, policy, started
from tests.support.logs import write_log


@pytest.fixture
def log(tmp_path, capsys):
    def run(*words):
        parser = argparse.ArgumentParser()
        configure_log(parser)
        assert log_command(parser.parse_args([*words, "--dir", str(tmp_path)])) == 0
        return capsys.readouterr()

    return run


def test_each_event_is_one_line(tmp_path, log):
    fields = {"method": "GET", "path": "/a", "nearest_rule": "api", "process": Process(7, "curl"), "count": 2}
    events = [
        decision(verdict="deny", debit=Charge(9), **fields),
        ended(),
        DaemonRecovered(runs=2, rebooted=False),
    ]
    write_log(tmp_path, map(msgspec.to_builtins, events))

    assert [line.removeprefix("2027-01-01T00:00:00.000Z  ") for line in log().out.splitlines()] == [
        "r-1  deny          GET api.example.test:443/a  host-not-allowed, nearest rule api, 9 B,"
        " 2 times, curl[7]",
        "r-1  run_ended     completed, sent 0 B of 9.8 KiB, 0 denied",
        "-  daemon_recovered  runs 2, rebooted False",
    ]


def test_what_a_later_release_wrote_is_shown_whole(tmp_path, log):
    start = msgspec.to_builtins(started(policy("{version: 1, agent: a, rules: []}")))
    start["policy"]["budget"]["requests"] = 5
    pruned = {"event": "log_pruned", "from_seq": 1, "through_seq": 0, "cause": "size"}
    stored = write_log(tmp_path, [start, {"event": "rule_renamed", "rule": "api"}, pruned])

    assert [json.loads(line) for line in log("--json").out.splitlines()] == stored
    lines = log().out.splitlines()
    assert "'requests': 5" in lines[0]
    assert lines[1].endswith("rule_renamed  rule api")
    assert lines[2].endswith("cause size")
    assert log("verify").out.startswith("3 records verified")


def test_only_a_name_that_no_event_has_is_called_mistyped(tmp_path, log):
    write_log(tmp_path, [msgspec.to_builtins(ended())])
    assert "no event" not in log("--event", "daemon_recovered").err
    assert "run_ended" in log("--event", "run_endd").err


@pytest.mark.parametrize("flag", [["--last", "0"], ["--follow"], ["--run", "r-1"]])
def test_verify_takes_no_filter(log, flag):
    with pytest.raises(InvalidInput, match="takes no filter"):
        log("verify", *flag)
