import dataclasses

import pytest

from ebpf_egress.config import settings, targets
from ebpf_egress.errors import InvalidInput

SAMPLE = """\
state_dir: state
upstream_dns: [203.0.113.53, "[2001:db8::53]:5353"]
notify:
  - webhook: https://hooks.example.test/page
  - exec: [/usr/local/bin/page, --urgent]
require: [justification, identity]
metrics: 127.0.0.1:9464
node_name: Zürich
retention: 30d
splice_tunnels: yes
audit_stdout: false
broker_workers: 2
event_buffer: 8MiB
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "node.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return dataclasses.replace(settings.load(str(file)), file=None, state_dir_link=None)

    return load


@pytest.mark.parametrize(
    "saved",
    [SAMPLE, SAMPLE.replace("\n", "\r\n"), f"\ufeff{SAMPLE}", f"---\n{SAMPLE.rstrip()}"],
    ids=["plain", "crlf", "bom", "marker-and-no-last-newline"],
)
def test_a_file_means_the_same_however_it_was_saved(load, tmp_path, saved):
    assert load(saved) == settings.Settings(
        state_dir=str(tmp_path / "state"),
        upstream_dns=("203.0.113.53", "[2001:db8::53]:5353"),
        notify=(
            targets.WebhookSetting("https://hooks.example.test/page"),
            targets.ExecSetting(("/usr/local/bin/page", "--urgent")),
        ),
        require=("justification", "identity"),
        metrics="127.0.0.1:9464",
        node_name="Zürich",
        retention=30 * 86400,
        splice_tunnels=True,
        broker_workers=2,
        event_buffer=8 << 20,
    )


@pytest.mark.parametrize("content", ["", "# nothing yet\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == settings.Settings()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("requires: [identity]", 'did you mean "require"'),
        ("require: [ticket]", "ticket"),
        ("node_name: two", "node_name"),
        ("state_dir: ~/state", "write the whole path"),
        ("upstream_dns: [dns.example.test]", "write an address"),
        ("metrics: 9464", "address and port"),
        ("splice_tunnels: maybe", "maybe"),
        ("broker_workers: 0", "from 1 to 64"),
        ("event_buffer: 8MB", "power of two"),
        ("notify: [{webhook: hooks.example.test}]", "https://"),
        ("notify: [{webhook: 'https://a.test', exec: [page]}]", "either"),
        ("notify: [{exec: []}]", "exec"),
        ("version: 2", "version"),
    ],
)
def test_an_error_names_its_file_line_and_cause(load, tmp_path, line, cause):
    with pytest.raises(InvalidInput) as caught:
        load(f"node_name: one\r\n\r\n{line}\r\n")
    assert str(caught.value).startswith(f"{tmp_path}/node.yaml:3: ")
    assert cause in str(caught.value)


def test_all_errors_are_given_at_once(load):
    with pytest.raises(InvalidInput, match=r":1: .*\n.*:2: "):
        load("metrics: x\nbroker_workers: x\n")


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    """Falling back on the defaults would drop `require` and `notify` in silence."""
    monkeypatch.setenv("EBPF_EGRESS_CONFIG", str(tmp_path / "absent.yaml"))
    with pytest.raises(InvalidInput, match=r"absent\.yaml: cannot read it"):
        settings.load()
