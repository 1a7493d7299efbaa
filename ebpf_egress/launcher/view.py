"""Builds the command's view of the file system, which is the node's without the enforcement state.

It also hides each local service that would act for the command from outside its cgroup, such as Docker.
"""

import os
import re
import stat

from ebpf_egress.config.paths import SANDBOX_FILES
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.launcher import syscalls
from ebpf_egress.launcher.syscalls import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC
from ebpf_egress.launcher.user import User

_SERVICES_IN_RUN = {
    *("nscd", "avahi-daemon", "dbus", "systemd", "user", "cups", "screen", "tmux", "tailscale"),
    *("docker", "containerd", "podman", "crio", "buildkit", "k0s", "k3s", "lxc", "lxd", "incus", "libvirt"),
    *("netns", "cilium", "calico", "ebpf-egress"),
}
_KEPT_OF_SYSTEMD = ("resolve/resolv.conf", "resolve/stub-resolv.conf", "journal", "userdb")
_SERVICES_ELSEWHERE = (
    "/var/lib/incus/unix.socket",
    "/var/lib/lxd/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "{home}/.docker/desktop",
    "{home}/.docker/run",
)
# A second proc would show the processes outside, and through them the node's own view.
_HIDDEN_FILE_SYSTEMS = (b"cgroup", b"cgroup2", b"bpf", b"proc")
_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
_SCRATCH_SIZE = "64m"


def build(user: User, hide: list[str], files: dict[str, str], mounts: list[tuple[str, str]]) -> None:
    """Rearrange this process's mounts, which must be in a namespace of its own."""
    folder = _working_folder()
    mask = os.umask(0o022)
    syscalls.mount("", "/", flags=MS_REC | syscalls.MS_SLAVE)
    syscalls.mount("proc", "/proc", "proc", _INERT, "hidepid=ptraceable")

    # Sources lie in what is about to be hidden.
    contents = {name: _read(source) for name, source in files.items()}
    for source, target in mounts:
        if os.path.exists(target):
            _bind_read_only(source, target)

    _rebuild_run(user)
    services = [path.format(home=user.home) for path in _SERVICES_ELSEWHERE]
    for path in ("/sys/fs/cgroup", "/sys/fs/bpf", *hide, *services):
        _cover(path)
    _cover_file_systems()
    _publish(contents)
    _fall_through_to_dns()

    syscalls.make_read_only("/sys")
    if user.uid == 0:
        # Others cannot write these anyway, and a covered /proc would stop them from nesting a sandbox.
        for path in ("/proc/sys", "/proc/sysrq-trigger"):
            if os.path.exists(path):
                _bind_read_only(path, path)

    tmux = f"/tmp/tmux-{user.uid}"
    if os.path.isdir(tmux) and not os.path.islink(tmux):
        _scratch(tmux, f"mode=700,uid={user.uid},gid={user.gid}")

    os.umask(mask)
    try:
        os.chdir(folder)  # The old working folder still leads to what the new mounts hide.
    except OSError:
        raise CannotEnforce(f"the working folder {folder} is hidden from runs; start elsewhere") from None


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise CannotEnforce("the working folder no longer exists; start elsewhere") from None


def _rebuild_run(user: User) -> None:
    """Make a new /run of the node's entries, less the local services and every socket directly in it.

    Covering the sockets would not do: a service that starts or restarts later makes a new, uncovered one.
    """
    descriptor = os.open("/run", os.O_PATH)
    old = f"/proc/self/fd/{descriptor}"
    _scratch("/run", "mode=755")
    names = [name for name in os.listdir(old) if name not in _SERVICES_IN_RUN]
    for name in (*names, *(f"systemd/{name}" for name in _KEPT_OF_SYSTEMD)):
        try:
            _carry_over(f"{old}/{name}", f"/run/{name}")
        except FileNotFoundError:
            continue
    os.close(descriptor)
    os.mkdir(SANDBOX_FILES)
    os.mkdir("/run/user")
    os.mkdir(f"/run/user/{user.uid}", 0o700)
    os.chown(f"/run/user/{user.uid}", user.uid, user.gid)


def _carry_over(source: str, target: str) -> None:
    mode = os.lstat(source).st_mode
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISDIR(mode):
        os.mkdir(target)
        syscalls.mount(source, target, flags=MS_BIND | MS_REC)
    elif stat.S_ISREG(mode):
        os.mknod(target)
        syscalls.mount(source, target, flags=MS_BIND)


def _cover(path: str) -> None:
    if os.path.isdir(path):
        syscalls.mount("hidden", path, "tmpfs", _INERT | MS_RDONLY, "mode=755")
    elif os.path.exists(path):
        _bind_read_only(os.devnull, path)


def _cover_file_systems() -> None:
    for line in _read("/proc/self/mountinfo").splitlines():
        fields, _, rest = line.partition(b" - ")
        if rest.split(b" ")[0] not in _HIDDEN_FILE_SYSTEMS:
            continue
        _, _, device, _, escaped = fields.split(b" ")[:5]
        path = os.fsdecode(
            escaped.decode("unicode_escape").encode("latin-1") if b"\\" in escaped else escaped
        )
        if path == "/proc" or not os.path.exists(path):
            continue
        if os.stat(path).st_dev == os.makedev(*map(int, device.split(b":"))) != os.stat("/proc").st_dev:
            _cover(path)


def _publish(contents: dict[str, bytes]) -> None:
    _scratch(SANDBOX_FILES, "mode=755")
    for name, data in contents.items():
        _write(f"{SANDBOX_FILES}/{name}", data)
    syscalls.make_read_only(SANDBOX_FILES)


def _fall_through_to_dns() -> None:
    """Where glibc is told to ask systemd-resolved and never DNS, hiding that would leave it no resolver."""
    path, copy = "/etc/nsswitch.conf", "/run/nsswitch.conf"
    text = _read(path) if os.path.exists(path) else b""
    if b"resolve" not in text:
        return
    hosts = re.search(rb"(?m)^[ \t]*hosts:([^#\n]*)", text)
    if hosts and b"resolve" in hosts[1].split() and b"dns" not in hosts[1].split():
        _write(copy, text[: hosts.start()] + b"hosts: files dns " + text[hosts.end() :])
        _bind_read_only(copy, path)


def _scratch(target: str, options: str) -> None:
    syscalls.mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, f"size={_SCRATCH_SIZE},{options}")


def _bind_read_only(source: str, target: str) -> None:
    syscalls.mount(source, target, flags=MS_BIND)
    syscalls.make_read_only(target)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
