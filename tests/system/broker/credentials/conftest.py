"""Every test here ends with a search for its secrets in all that the sandbox and the operator could read."""

import secrets
import sys

import pytest

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.policy.matchers.secrets import holds_secret
from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY

# Each source's command is a file that its test writes, and each server's name is one that its test serves.
SOURCES = ("minted", "failing", "hanging")
_FILES = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /run/ebpf-egress/*"


@pytest.fixture(scope="module")
def site():
    with Lab(broker_workers=1) as lab:
        recipe = [sys.executable, REPOSITORY / "configs/credentials/github-app-token.py"]
        client = {"client_id": "agents", "client_secret_file": lab.dir / "client-secret", "scope": "read"}
        lab.configure(
            notify=[{"exec": ["/bin/sh", "-c", f"cat >>{lab.dir}/notifications"]}],
            credentials={
                **{name: {"exec": [lab.dir / name]} for name in SOURCES},
                "slow": {"exec": [lab.dir / "hanging"], "timeout": "1s"},
                "aws-session": {"exec": [lab.dir / "credential-process"]},
                "crm": {"oauth2": {"token_url": "https://id.example.test/token", **client}},
                "github-token": {
                    "exec": [
                        *(*recipe, "--app", "1234", "--installation", "56", "--key", lab.dir / "app.pem"),
                        *("--api", "https://github.example.test", "--repository", "app"),
                    ]
                },
            },
        )
        lab.write("client-secret", "not set yet")
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


class Vault:
    """This makes a test's secrets, starts its runs, and keeps what they received."""

    def __init__(self, lab):
        self.lab, self.secrets, self.seen, self.agents, self.runs = lab, [], [], [], []

    def secret(self, name=None):
        """Make a secret, and store it if it has a name."""
        self.secrets.append(value := f"Zz{secrets.token_urlsafe(18)}+{secrets.token_hex(4)}")
        if name:
            self.lab.write(f"credentials/{name}", value, 0o600)
        return value

    def run(self, rules, *command, flags=(), **options):
        """Run a command, which then prints its environment and the files that might hold a secret."""
        self.runs.append(run := f"run-{secrets.token_hex(4)}")
        script = f'"$@"; status=$?; {self.dump()} >{self.lab.scratch}/{run}; exit $status'
        policy = contract_flags(self.lab, *rules)
        words = ("run", "--id", run, *policy, *flags, "--", "sh", "-c", script, "sh")
        done = self.lab.egress(*words, *command, **options)
        dump = self.lab.scratch / run
        self.seen += [done.stdout, done.stderr, dump.read_text() if dump.exists() else ""]
        if done.returncode == 125:
            self.runs.pop()
        return done

    def dump(self):
        files = f"{_FILES} {self.lab.credentials_dir}/* {self.lab.dir}/client-secret"
        return f'(env; cat {files}) 2>&1 | tr -c "[:print:]" " "'

    def leaks(self):
        lab = self.lab
        places = {"the sandbox": "\n".join(map(str, self.seen)), "status": str(lab.status())}
        for run in self.runs:
            lab.wait_event(run_id=run, event="run_ended")
        if self.runs:
            lab.egress("report", self.runs[-1], "-o", lab.dir / "report.html", check=True)
            wait_for(lambda: not lab.status()["node"]["outbox_pending"], "the notifications")
        files = [*lab.state_dir.glob("audit/*.jsonl"), *lab.state_dir.glob("runs.db*"), lab.daemon_log]
        files += [path for path in (lab.dir / "notifications", lab.dir / "report.html") if path.exists()]
        places |= {path.name: path.read_text("latin-1") for path in files}
        found = [name for name, text in places.items() if any(secret in text for secret in self.secrets)]
        received = "\n".join(str(each) for each in self.seen if not isinstance(each, str)).encode()
        return found + ["an encoding"] * holds_secret(received, [s.encode() for s in self.secrets])


@pytest.fixture
def vault(site):
    vault = Vault(site)
    yield vault
    assert vault.leaks() == []


@pytest.fixture
def agent_for(vault, start):
    """Give a function like `start`, whose agent's answers are searched for secrets too."""

    def agent_for(*rules, **options):
        agent = start(*rules, **options)
        for way in ("ask", "ask_http2"):
            setattr(agent, way, _recording(getattr(agent, way), vault.seen))
        vault.agents.append(agent)
        vault.runs.append(agent.id)
        return agent

    yield agent_for
    for agent in vault.agents:
        vault.seen.append(agent.command("sh", "-c", vault.dump())[1])


def _recording(ask, seen):
    def recorded(*args, **options):
        answer = ask(*args, **options)
        seen.append((list(answer.headers.items()), answer.body))
        return answer

    return recorded
