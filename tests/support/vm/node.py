"""`vagrant/provision.sh` turns a systemd guest into a node. Its only link leads into a lab."""

import contextlib
import hashlib
import shutil
import subprocess
import sys
import tomllib

from ebpf_egress.lab import network
from tests.support.paths import REPOSITORY
from tests.support.vm import debian
from tests.support.vm.guest import Guest
from tests.support.vm.kernels import CACHE, building

GATEWAY, ADDRESS = "198.51.100.5", "198.51.100.6"
PACKAGE_LISTS = ("scripts/packages/base.txt", "vagrant/packages.txt")
DOCKER = ("apparmor", "docker.io")
SOURCE = "/usr/local/src/ebpf-egress"

PROVISION = f"""
ip link set eth0 up
ip address add {ADDRESS}/30 dev eth0
ip route add default via {GATEWAY}
cp /share/resolv.conf /etc/
mkdir -p /etc/ebpf-egress
cp /share/lab-ca.pem /etc/ebpf-egress/
echo 'upstream_ca: /etc/ebpf-egress/lab-ca.pem' > /etc/ebpf-egress/node.yaml
cp -r /share/source {SOURCE}
PIP_NO_INDEX=1 PIP_FIND_LINKS=/share/wheels {SOURCE}/vagrant/provision.sh /share/ebpf_egress-*.whl
"""


@contextlib.contextmanager
def provisioned(lab, series):
    """With no way out, Debian's packages are in the image already and Python's come from a folder."""
    packages = [name for file in PACKAGE_LISTS for name in (REPOSITORY / file).read_text().split()]
    disk, wheels = debian.image([*packages, *DOCKER]), _wheels()
    with lab.netlink() as ip:
        ip.link("add", ifname="tap0", kind="tuntap", mode="tap")
        ip.link("set", ifname="tap0", state="up")
    network.configure(lab, "tap0", [f"{GATEWAY}/30"])
    with Guest(series, disk, tap="tap0", prefix=["nsenter", f"--net={lab.netns}"]) as guest:
        shutil.copytree(wheels, guest.share / "wheels")
        shutil.copy(lab.resolv_conf, guest.share)
        shutil.copy(lab.ca.path, guest.share / "lab-ca.pem")
        unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.bpf.o")
        shutil.copytree(REPOSITORY, guest.share / "source", ignore=unwanted)
        # Built here, since an emulated CPU takes minutes to unpack the compiler.
        build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={guest.share}"]
        subprocess.run(build, cwd=guest.share / "source", check=True)
        print(guest.check(PROVISION, 3000))
        yield guest


def _wheels():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"]
    name = "wheels-" + hashlib.sha256(" ".join(wanted).encode()).hexdigest()[:12]
    with building(name) as folder:
        if folder:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
            subprocess.run([*download, "--only-binary=:all:", "--python-version=3.11", *wanted], check=True)
    return CACHE / name
