"""Generated documents, under a `graphql` rule, against a real server."""

import json
import os
import socket
import sys
from collections import Counter
from pathlib import Path
from random import Random
from urllib.parse import urlencode

import pytest

HOST = "graph.example.test"
URL = f"https://{HOST}/graphql"
DOCUMENTS = int(os.environ.get("GRAPHQL_DOCUMENTS", 200))
JSON = {"Content-Type": "application/json"}
GAPS = [" ", " ", " ", ",", "\n", "\r\n", " # mutation { b }\n", "\ufeff"]
ODD_GAPS = ["#\r", "#\u2028", " #", '"""']
ARGUMENTS = ["", "", '(s: "} mutation { b")', '(s: """ \\""" } mutation { b """)']


@pytest.fixture(scope="module")
def server(site):
    program = Path(__file__).parent / "programs/graphql_server.py"
    site.world.serve(sys.executable, program, site.world.place(HOST), site.ca.issue(HOST).both, port=443)


def some_call(random):
    fragments = []

    def selection(root, depth):
        form = random.randrange(5) if depth < 2 else 0
        if form < 3:
            return [random.choice(["", "a:", "x:"]), random.choice("aab"), random.choice(ARGUMENTS)]
        inner = ["{", *selection(root, depth + 1), "}"]
        if form == 3:
            return ["...", random.choice(["", f"on {root}", "@include(if: true)"]), *inner]
        fragments.append(["fragment", name := f"F{len(fragments)}", "on", root, *inner])
        return ["...", name]

    names = [random.choice(["A", "B", "query", "mutation", ""]) for _ in range(random.choice([1, 1, 2, 3]))]
    kinds = random.choices(["query", "mutation"], k=len(names))
    parts = [
        [kind, name, "{", *selection(kind.title(), 0), "}"] for kind, name in zip(kinds, names, strict=True)
    ]
    parts += fragments
    random.shuffle(parts)
    words = (word for part in parts for word in part)
    text = "".join(word + random.choice(ODD_GAPS if random.random() < 0.01 else GAPS) for word in words)
    return {"query": text, "operationName": random.choice([*names, *names, ""])}


def send_all(agent):
    """Send the documents. Count the statuses, and the mutations that the server ran."""
    random, statuses, connection = Random(0), Counter(), agent.http(URL)
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(DOCUMENTS):
        call = some_call(random)
        if random.random() < 0.25:
            answer = agent.ask("GET", f"{URL}?{urlencode(call)}", on=connection)
        else:
            answer = agent.ask("POST", URL, json.dumps(call), JSON, on=connection)
        statuses[answer.status] += 1
    answer = agent.ask("POST", URL, '{"query": "{ ran }"}', JSON, on=connection)
    return statuses, Counter(json.loads(answer.body)["data"]["ran"])


def test_no_document_that_is_allowed_runs_an_unlisted_mutation(server, start):
    rule = {"destination": URL, "justification": "test"}
    _, unchecked = send_all(start(rule | {"methods": ["GET", "POST"]}))
    assert min(unchecked["a"], unchecked["b"]) > DOCUMENTS / 40
    statuses, ran = send_all(start(rule | {"graphql": ["query"]}))
    assert ran == {}
    assert min(statuses[200], statuses[403]) > DOCUMENTS / 8
    _, ran = send_all(start(rule | {"graphql": ["query", "mutation.a"]}))
    assert set(ran) == {"a"}


def test_only_the_mutations_that_were_used_are_proposed(site, server, start):
    agent = start(
        {"destination": URL, "graphql": ["query", "mutation"], "justification": "test"}, agent="one"
    )
    assert agent.ask("POST", URL, '{"query": "mutation { x: a }"}', JSON).status == 200
    assert agent.ask("POST", URL, '{"query": "{ ran }"}', JSON).status == 200
    assert [event["operation"] for event in agent.decisions(2)] == [["mutation.a"], ["query.ran"]]
    [rule] = json.loads(site.egress("propose", "--agent", "one", "--json", check=True).stdout)["rules"]
    assert rule["graphql"] == ["mutation.a", "query"]
