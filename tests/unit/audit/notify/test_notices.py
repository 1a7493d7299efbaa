from ebpf_egress.audit.log import query
from ebpf_egress.audit.notify.notices import notification
from ebpf_egress.model.events import Alert
from tests.support.events import decision, ended, total


def test_an_end_is_told_with_what_an_operator_needs(folder, open_log):
    log = open_log()
    log.extend([decision(run, path=f"/{n}") for n in range(30) for run in ("r-1", "r-2")])
    rows = [total(f"h{n}.test", n) for n in range(15)]
    end = log.append(ended(state="budget_exhausted", destinations=rows, reason="bytes_out"))

    payload = notification(str(folder), end)

    assert (payload["node"], payload["cause"]) == ("node-1", "budget_exhausted (bytes_out)")
    assert (payload["seq"], payload["hash"]) == log.head
    assert [row["bytes_out"] for row in payload["top_destinations"]] == list(range(14, 4, -1))
    assert [d["path"] for d in payload["last_decisions"]] == [f"/{n}" for n in range(20, 30)]
    assert payload["reauthorize"] == "ebpf-egress reauthorize r-1 --by WHO --ticket TICKET"
    assert notification(str(folder), log.append(ended("r-2"))) is None


def test_another_way_to_reauthorize_replaces_the_command(folder):
    payload = notification(str(folder), ended(state="revoked"), "kubectl edit run r-1")
    assert payload["reauthorize"] == "kubectl edit run r-1"
    assert payload["text"].endswith("ended as revoked. To let it carry on: kubectl edit run r-1")


def test_an_alert_is_its_whole_record_and_a_line_that_mentions_nobody(folder, open_log):
    payload = notification(str(folder), open_log().append(Alert(kind="budget", message="<!here>\n")))

    assert payload.pop("text") == "ebpf-egress on node-1: &lt;!here&gt;\\n"
    assert [payload] == list(query.records(str(folder)))
