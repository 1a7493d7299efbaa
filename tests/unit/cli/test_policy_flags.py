import argparse

from ebpf_egress.cli.policy_flags import add_policy_flags, policy_flags
from ebpf_egress.model.flags import PolicyFlags


def parsed(*words):
    parser = argparse.ArgumentParser()
    add_policy_flags(parser)
    return policy_flags(parser.parse_args(words))


def test_the_command_has_exactly_the_flags_that_the_daemon_reads():
    """The daemon drops a flag that PolicyFlags lacks, so a new dimension's limit would be lost."""
    assert parsed().keys() == PolicyFlags.__annotations__.keys()


def test_limits_are_passed_on_as_they_were_typed():
    flags = parsed("--max-bytes", "1MiB", "--max-destinations", "unlimited", "--window", "5m")
    assert (flags["max_bytes"], flags["max_destinations"], flags["window"]) == ("1MiB", "unlimited", "5m")


def test_no_credentials_differs_from_not_saying():
    assert parsed()["credentials"] is None
    assert parsed("--credentials", "")["credentials"] == []
    assert parsed("--credentials", "a, b", "--credentials", "c")["credentials"] == ["a", "b", "c"]
