import json
import select
from pathlib import Path

AUTHORITY = "--by", "dana", "--ticket", "OPS-7"
CONTRACT = """
    version: 1
    agent: intake
    budget: {bytes_out: 100000}
    rules:
      - {id: db, destination: "tcp://db.test:5432", class: internal-service}
      - {id: stats, destination: "udp://stats.test:8125", class: internal-service}
      - {id: mirror, destination: mirror.test, class: public-web}
      - id: records
        destination: https://api.test/
        class: third-party-api
        methods: [GET, POST]
        justification: OPS-1
    deny: [banned.test]
"""


class Agent:
    """`agent.py` under `ebpf-egress run`, or in a cgroup. Its actions are this object's methods."""

    def __init__(self, lab, *flags, cgroup=None):
        script = lab.dir / "agent.py"
        if not script.exists():
            lab.write(script.name, Path(__file__).with_name("agent.py").read_bytes())
        command = "/usr/bin/python3", "-I", "-S", script
        if cgroup:
            self.process = lab.popen(*command, user="nobody", cgroup=cgroup, text=False, bufsize=0)
        else:
            words = "run", "--user", "nobody", *flags, "--", *command
            self.process = lab.egress_popen(*words, text=False, bufsize=0)
        self.run = self.whoami()

    def __getattr__(self, action):
        def act(*arguments):
            self.begin(action, *arguments)
            return self.answer()

        return act

    def begin(self, *words):
        self.process.stdin.write(json.dumps(words).encode() + b"\n")

    def has_answered(self, timeout=0):
        return bool(select.select([self.process.stdout], [], [], timeout)[0])

    def answer(self):
        assert self.has_answered(30), "the agent is silent"
        line = self.process.stdout.readline()
        assert line, f"the agent is gone: {self.process.stderr.read()}"
        return json.loads(line)

    def finish(self):
        """Let it exit, and give the status of `run`."""
        self.process.communicate(timeout=30)
        return self.process.returncode


def refused(answer):
    """Refused at once. A flow that only hangs has not been stopped."""
    return answer == 403 or (isinstance(answer, dict) and answer["error"] != "TimeoutError")


def egress_json(lab, *words):
    return json.loads(lab.egress(*words, "--json", check=True).stdout)


def payloads(webhook, **fields):
    bodies = [json.loads(request.body) for request in webhook.requests if request.body]
    return [body for body in bodies if fields.items() <= body.items()]
