"""A state folder and pinned maps that one release wrote open whole under the other."""

import html
import re

import pytest

from ebpf_egress.lab import Reply, wait_for
from tests.support.released import NEW, OLD
from tests.system.compat.compare import PROSE, assert_same, commands, results
from tests.system.compat.scenario import POLICY, Scenario

# A summary takes a minute to come.
NOT_PROVOKED = {"summary"}


def documented(page, heading):
    """The names in the first column of the first table under a heading of the released manual."""
    section = (OLD.source / "docs" / page).read_text().partition(f"\n## {heading}\n")[2]
    return set(re.findall(r"^\| `(\w+)`", section.partition("|---|")[2].partition("\n\n")[0], re.MULTILINE))


def read_offline(release, lab, runs):
    lines = [["log", "--json"], ["log", "verify", "--json"], ["status", "--all", "--json"], ["ca", "--json"]]
    lines += [["log", "--json", "--decision", "deny", "--last", "50"], ["log", "--json", "--event", "alert"]]
    lines += [["propose", "--json", "--agent", agent] for agent in ("worker", "ad-hoc")]
    for run in runs:
        lines += [["status", run, "--json"], ["log", "--json", "--run", run], ["report", run]]
    seen = results(release, lines, lab)
    for run in runs:
        seen[f"report {run}"][1] = figures_in(seen[f"report {run}"][1])
    assert {status for status, _ in seen.values()} == {0}
    return without_clocks(seen)


def figures_in(page):
    """The words of a report that hold a digit or name a host. Its headings and layout may change.

    The first release left repeated denials out of its charts and badges, so those are not compared.
    """
    text = re.sub(r"<style.*?</style>|<svg.*?</svg>|\d+ deny(?=<)|<[^>]*>", " ", page, flags=re.DOTALL)
    return {word.strip(".,;") for word in html.unescape(text).split() if re.search(r"\d|\.test", word)}


def without_clocks(value):
    """The window that an active run has used grows between two readings."""
    if isinstance(value, list):
        return [without_clocks(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    if value.get("state") == "active" and "budget" in value:
        value["budget"]["window"]["used"] = 0
    return {key: without_clocks(inner) for key, inner in value.items()}


def read_from_daemon(release, lab, runs):
    lines = [[command, run, "--json"] for run in runs for command in ("status", "reconcile")]
    seen = results(release, lines, lab)
    for run in runs:
        del seen[f"status {run} --json"][1][0]["node"]
        for result in seen[f"reconcile {run} --json"][1]:
            # The first release left repeats out of the counts, and with them changes the order.
            result["attempts"] = {f"{row['destination']} {row['reason']}": True for row in result["attempts"]}
    return without_clocks(seen)


@pytest.mark.parametrize(("writer", "reader"), [(OLD, NEW), (NEW, OLD)], ids=["upgrade", "rollback"])
def test_the_other_release_carries_on_from_the_stored_state(lab, writer, reader):
    scenario = Scenario(lab, writer, writer)
    scenario.whole_day()
    assert documented("node.md", "Settings") <= lab.settings.keys()
    assert documented("audit.md", "Events") - {event["event"] for event in lab.events()} == NOT_PROVOKED
    runs = sorted({event["run_id"] for event in lab.events() if "run_id" in event})
    online = {writer: read_from_daemon(writer, lab, runs)}
    lab.stop_daemon()
    logged, owed = lab.events(), scenario.notifications()
    old, new = (read_offline(release, lab, runs) for release in (OLD, NEW))
    for run in runs:
        old_page, new_page = (seen.pop(f"report {run}")[1] for seen in (old, new))
        assert old_page <= new_page, run
    assert_same(old, new)

    scenario.webhook.requests.clear()
    scenario.webhook.app = lambda request: Reply()
    scenario.release, lab.program = reader, reader.program
    scenario.start_daemon(reader)
    online[reader] = read_from_daemon(reader, lab, runs)
    assert_same(online[OLD], online[NEW], PROSE)
    assert owed
    wait_for(lambda: owed.items() <= scenario.notifications().items(), "the notifications that were owed")

    assert scenario.run("retry-again", *POLICY, "--task", "held") == scenario.seen["run retry"]["exit"] != 0
    assert scenario.run("claimed-2") == scenario.run("traffic", *POLICY) == scenario.seen["run retry"]["exit"]
    assert scenario.run("pending-2", script="curl -sf https://api.test/v1/7") == 0
    claimed = lab.status("pending-2")
    assert (claimed["parent"], claimed["policy_hash"]) == ("pending", lab.status("pending")["policy_hash"])
    scenario.stray("unusual-again", 12)
    lab.wait_event(kind="new-denied-destinations", run_id="unusual-again")  # This takes the earlier history.

    lab.stop_daemon()
    assert lab.events()[: len(logged)] == logged
    head = "{seq}:{hash}".format(**logged[-1])
    for release in (writer, reader):
        assert commands(release, [["log", "verify", "--head", head]], lab)[0]["exit"] == 0
