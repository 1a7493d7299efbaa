"""Builds git pushes, and takes a request through the broker's inspector with no socket."""

from types import SimpleNamespace

from ebpf_egress.broker.credentials.cookies import CookieJar
from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.broker.inspect.body import BodyInspector
from ebpf_egress.broker.inspect.judge import BufferMode, Judge
from tests.support.policies import NOW

PUSH = "application/x-git-receive-pack-request"


def pkt_line(text):
    return b"%04x%s" % (len(text.encode()) + 4, text.encode())


def push(*refs, options=(), shallow=False):
    """A ref that starts with a colon is deleted, as in a refspec."""
    lines = [f"{'1' * 40} {('0' if ref[0] == ':' else '2') * 40} {ref.lstrip(':')}" for ref in refs]
    lines[0] += "\0 report-status side-band-64k" + (" push-options" if options else "")
    commands = b"".join(map(pkt_line, [f"shallow {'3' * 40}"] * shallow + lines)) + b"0000"
    return commands + (b"".join(map(pkt_line, options)) + b"0000" if options else b"") + b"PACK\0\0\0\2"


def inspect(policy, line, body=b"", kind="application/json", *, headers=(), observe=False, step=1 << 30):
    """Return the final verdict on "METHOD /path" at a.test, and how much of the body had come by then."""
    method, target = line.split()
    sent = [("Host", "a.test"), *dict(headers).items()]
    sent += [("Content-Type", kind), ("Content-Length", str(len(body)))] if body else []
    request = RequestHead("https", 443, method, target.encode(), [(n.encode(), v.encode()) for n, v in sent])
    request.settle_host(None)
    run = SimpleNamespace(
        judge=Judge(policy, observe), credentials=SimpleNamespace(values=list), cookies=CookieJar()
    )
    run.now, run.reserve = lambda: NOW, lambda size: True
    inspector = BodyInspector(run, request)
    verdict = inspector.judge_head()
    outcome = verdict if verdict.buffering is BufferMode.NOTHING else inspector.judge_body()
    for at in range(0, len(body), step):
        if outcome is None:
            inspector.hold(body[at : at + step])
            outcome = inspector.judge_body()
    if outcome is None:
        inspector.trailers = []
        outcome = inspector.judge_body()
    return (outcome() if callable(outcome) else outcome), inspector.held_bytes


def allows(*args, **options):
    decision = inspect(*args, **options)[0].decision
    assert decision.reason.slug in ("allowed", "operation-not-allowed"), decision
    return decision.allowed
