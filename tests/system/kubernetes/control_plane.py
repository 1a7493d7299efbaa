"""A real etcd and kube-apiserver run inside a network namespace that the caller made."""

import json
import secrets
import subprocess
import time
from pathlib import Path

from tests.support.paths import REPOSITORY

PROGRAMS = REPOSITORY / ".cache/kubernetes/bin"
MANIFESTS = REPOSITORY / "configs/kubernetes"
SERVICES = "10.96.0.0/24"


def eventually(probe, seconds=60, pause=0.2):
    """Wait for the first true value that `probe` gives."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(pause)
    return value


class ControlPlane:
    """`prefix` is the command that enters the namespace. The users `admin` and `alice` may do anything."""

    def __init__(self, folder, prefix, address="127.0.0.1"):
        assert (PROGRAMS / "kube-apiserver").exists(), "run `make setup-test` first"
        self.folder, self.prefix, self.address = Path(folder), list(prefix), address
        self.server = f"https://{address}:6443"
        self.ca = self.folder / "server.crt"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "alice")}
        self._processes = {}

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._write_credentials()
            self.start("etcd", "--data-dir=etcd", "--logger=zap", "--log-level=error")
            self.start_api_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for program in reversed(list(self._processes)):
            self.stop(program)

    def start(self, program, *arguments):
        with open(self.folder / f"{program}.log", "ab") as log:
            self._processes[program] = subprocess.Popen(
                [*self.prefix, "setpriv", "--pdeathsig", "KILL", "env", "-C", self.folder, PROGRAMS / program,
                 *arguments],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip

    def stop(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def start_api_server(self):
        on_loopback = self.address == "127.0.0.1"
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--endpoint-reconciler-type={'none' if on_loopback else 'lease'}",
            f"--service-cluster-ip-range={SERVICES}",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.test",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )

        def ready():
            log = self.folder / "kube-apiserver.log"
            assert self._processes["kube-apiserver"].poll() is None, log.read_text()[-3000:]
            return self.attempt("get", "--raw=/readyz").returncode == 0

        eventually(ready, seconds=150, pause=0.5)

    def attempt(self, *arguments, input=None, user="admin", token=None):
        command = [*self.prefix, PROGRAMS / "kubectl", f"--kubeconfig={self.kubeconfig}"]
        command += [f"--cache-dir={self.folder}/cache", f"--token={token or self.tokens[user]}", *arguments]
        text = input if isinstance(input, str | None) else json.dumps(input)
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    def kubectl(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, f"kubectl {arguments}: {result.stderr}"
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-o", "json", *arguments))

    def create(self, manifest):
        return json.loads(self.kubectl("create", "--validate=false", "-o", "json", "-f", "-", input=manifest))

    def _write_credentials(self):
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=kubernetes",
             "-addext", f"subjectAltName=IP:{self.address},IP:10.96.0.1",
             "-keyout", "server.key", "-out", "server.crt"],
            cwd=self.folder, check=True, capture_output=True,
        )  # fmt: skip
        lines = [f"{token},{user},{user},system:masters\n" for user, token in self.tokens.items()]
        (self.folder / "tokens.csv").write_text("".join(lines))
        self.kubeconfig = self.folder / "kubeconfig"
        cluster = {"server": self.server, "certificate-authority": "server.crt"}
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.tokens["admin"]}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
