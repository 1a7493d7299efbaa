"""This runs real runc containers in the lab. They see this machine's /usr and /etc, and the lab's folder."""

import json
import os
import pwd
import shutil
import subprocess

from ebpf_egress.client.containers import CONTAINERD_TASKS
from ebpf_egress.lab.keeper import SYSTEM_TRUST

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
STATE = "/run/runc"  # /run is the lab's own
# runc is shown the lab's cgroup as the whole hierarchy, so that it changes no other cgroup of this machine.
CONFINED_RUNC = """\
#!/bin/sh
exec unshare --mount sh -c 'mount --bind "$0" /sys/fs/cgroup && exec runc "$@"' {cgroup} "$@"
"""


class Container:
    """The bundle is `spec`; change it before `create`. It is laid out as containerd would lay it out.

        box = Container(node).start()
        node.egress("attach", "--container", box.reference, "--allow", "api.test")
        box.run("curl", "https://api.test", user="nobody")

    It has `guest`'s network: by default a new bridged one, or with `guest=lab` the node's.
    `wrapped` puts `ebpf-egress oci runtime` in front of runc, as Docker's runtime entry does.
    """

    def __init__(
        self, lab, *command, annotations=None, capabilities=(), guest=None, wrapped=False, options=()
    ):  # fmt: skip
        self.lab, self.guest = lab, guest or lab.guest(bridged=True)
        self._owns_guest = guest is None
        self.id = os.urandom(32).hex()
        self.reference = f"containerd://{self.id}"
        self.bundle = f"{CONTAINERD_TASKS}/lab/{self.id}"
        self.cgroup = lab.site.cgroup / self.id
        self._output = lab.dir / f"{self.id}.output"
        self.log = lab.dir / f"{self.id}.log"
        runc = lab.write(f"{self.id}.runc", CONFINED_RUNC.format(cgroup=lab.site.cgroup), 0o755)
        self._runc = [runc, "--root", STATE]
        wrapper = [*lab.program, "oci", "runtime", "--config", lab.config, "--runtime", runc, *options, "--"]
        self._runtime = [*wrapper, "--root", STATE] if wrapped else self._runc
        bundle_in_image = lab.inside(f"{self.bundle}/rootfs{SYSTEM_TRUST}")
        bundle_in_image.parent.mkdir(parents=True)
        bundle_in_image.touch()
        self.spec = self._spec(command or ("sleep", "3600"), annotations or {}, capabilities)
        lab.site.cleanup.callback(self.close)

    @property
    def pid(self):
        return int(self.lab.inside(f"{self.bundle}/init.pid").read_text())

    @property
    def status(self):
        state = self.lab.run(*self._runc, "state", self.id)
        return json.loads(state.stdout)["status"] if state.returncode == 0 else None

    @property
    def output(self):
        """This is what the first process has printed, and the runtime too while it made the container."""
        return self._output.read_text()

    def runtime(self, *words, **options):
        logging = ["--log", self.log, "--log-format", "json"]
        return self.lab.run(*self._runtime, *logging, *words, self.id, **options)

    def create(self, verb="create"):
        """Create the container, and return the runtime's exit status."""
        self.lab.inside(f"{self.bundle}/config.json").write_text(json.dumps(self.spec))
        with self._output.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            words = ["--bundle", self.bundle, "--pid-file", f"{self.bundle}/init.pid"]
            return self.runtime(verb, *words, **streams).returncode

    @property
    def hook(self):
        """This is the command of our OCI hook, which runs outside runc's view of the cgroups."""
        node = ["/usr/bin/nsenter", f"--mount=/proc/{self.lab.site.keeper_pid}/ns/mnt"]
        return [*node, *self.lab.program, "oci", "hook", "--config", str(self.lab.config)]

    def start(self):
        assert self.create() == 0, self.output
        self.runtime("start", check=True)
        return self

    def words(self, *words, user=None, env=None):
        """Return the command, for the node, that runs `words` in the container."""
        line = [*self._runc, "exec"]
        if user:
            line += ["--user", "{0.pw_uid}:{0.pw_gid}".format(pwd.getpwnam(user))]
        line += [f"--env={name}={value}" for name, value in (env or {}).items()]
        return [*line, self.id, *words]

    def run(self, *words, user=None, env=None, **options):
        return self.lab.run(*self.words(*words, user=user, env=env), **options)

    def popen(self, *words, user=None, env=None, **options):
        return self.lab.popen(*self.words(*words, user=user, env=env), **options)

    def close(self):
        """Remove the container, its cgroups and its link, as an engine does."""
        if not self.lab.inside(self.bundle).exists():
            return
        self.lab.run(*self._runc, "delete", "--force", self.id)
        shutil.rmtree(self.lab.inside(self.bundle))
        if self._owns_guest:
            self.guest.close()

    def _spec(self, command, annotations, capabilities):
        def bind(path, *more):
            return {
                "destination": str(path),
                "source": str(path),
                "type": "bind",
                "options": ["rbind", *more],
            }

        held = [f"CAP_{name}" for name in capabilities]
        namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]
        if self.guest is not self.lab:
            namespaces.append({"type": "network", "path": self.guest.netns})
        return {
            "ociVersion": "1.0.2",
            "root": {"path": f"{self.bundle}/rootfs"},
            "annotations": annotations,
            "process": {
                "args": [str(word) for word in command],
                "cwd": str(self.lab.dir),
                "env": [f"{name}={self.lab.env[name]}" for name in ("PATH", "HOME", "LANG")],
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), held),
            },
            "mounts": [
                {"destination": "/proc", "source": "proc", "type": "proc"},
                {"destination": "/dev", "source": "tmpfs", "type": "tmpfs", "options": ["mode=755"]},
                {"destination": "/tmp", "source": "tmpfs", "type": "tmpfs"},
                *(bind(folder, "ro") for folder in SYSTEM_FOLDERS if os.path.exists(folder)),
                bind(self.lab.dir),
                {"destination": str(self.lab.state_dir), "source": "tmpfs", "type": "tmpfs"},
            ],
            "linux": {"namespaces": namespaces, "cgroupsPath": f"/{self.id}"},
        }
