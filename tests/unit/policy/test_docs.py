"""docs/contracts.md says what the code does."""

import re
import shlex

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy import payloads
from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.credentials import CREDENTIAL_HEADERS
from ebpf_egress.policy.decide.guard import SPECIAL
from tests.support.paths import REPOSITORY

PAGE = (REPOSITORY / "docs/contracts.md").read_text()


def test_every_example_gives_the_output_shown(cli, monkeypatch):
    """A block that starts with a file's name is that file. Every YAML block must be one, and be used."""
    monkeypatch.setattr("time.time", lambda: 1798761600.0)
    files = {name: f"# {name}\n{text}" for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.S)}
    assert PAGE.count("```yaml") == sum(name.endswith(".yaml") for name in files)
    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.S))
    assert [name for name in files if name not in sessions] == []
    for example in sessions.split("$ ebpf-egress ")[1:]:
        command, _, shown = example.partition("\n")
        result = cli(*shlex.split(command), files=files)
        assert result.err + result.out == shown, command


def test_the_table_of_reasons_is_whole():
    rows = re.findall(r"^\| (\d+) \| `([a-z-]+)` \| \w", PAGE, re.M)
    assert rows == [(str(reason.value), reason.slug) for reason in Reason]


def test_the_lists_and_bounds_are_the_codes():
    # Since 3.13, Python ends a mapped address with a dotted quad.
    ranges = [str(each).replace("::ffff:0.0.0.0", "::ffff:0:0") for each in SPECIAL]
    words = [*CAPABILITIES, *CREDENTIAL_HEADERS, *ranges]
    assert [word for word in words if f"`{word}`" not in PAGE] == []
    table = PAGE.partition("| Part of the request |")[2].partition("\n\n")[0]
    bounds = [value for name, value in vars(payloads).items() if name.startswith("MAX_")]
    assert list(map(int, re.findall(r"\d+", table))) == bounds
