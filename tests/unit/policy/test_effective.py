from tests.support.policies import contract, error, load, reason

CONTRACT = contract(
    "id: api, class: third-party, destination: a.test/v1, methods: [GET, POST], credential: t, "
    "justification: T",
    "id: pypi, destination: [pypi.test, '*.files.test']",
    "id: db, class: internal, destination: 'tcp://db.test:5432'",
    top="budget: {destinations: 5, bytes_out: 1MiB}\ndeny: [no.test]",
)


def test_narrowing_a_live_run():
    start = load(CONTRACT)
    narrowed = start.narrowed(["internal", "pypi:authenticated-write"])
    asked = ("tcp://db.test:5432", "pypi.test", "DELETE pypi.test")
    assert [reason(narrowed, line) for line in asked] == ["rule-dropped", "allowed", "capability-not-allowed"]
    assert narrowed.narrowed(["internal", "pypi:authenticated-write"]) == narrowed
    assert narrowed.hash != start.hash
    assert "no rule or class" in error(start.narrowed, ["nothing"])
    assert "unknown capability" in error(start.narrowed, ["api:write"])


def test_dropping_the_tunnel_capability_drops_the_whole_tunnel():
    assert reason(load(CONTRACT).narrowed(["pypi:tunnel"]), "pypi.test") == "rule-dropped"
