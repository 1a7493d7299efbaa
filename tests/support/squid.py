"""Starts real Squid in a lab's world, and makes it the node's only way out.

squid = behind_squid(lab)                   # Do this before the lab's daemon starts.
lab.run("curl", url, env=squid.env)         # An unenforced client needs the usual variables.
lab.egress("run", "--allow", host, ...)     # An enforced one needs nothing.
squid.wait_for("CONNECT", f"{host}:443")    # This reads Squid's own log.
"""

import itertools
import shutil
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import quote

from ebpf_egress.lab import network, wait_for
from ebpf_egress.lab.world import DNS

USER, PASSWORD = "egress", "c0rp:p@ss/w0rd"
PORT = 3128

_numbers = itertools.count(1)
_CONFIG = """
http_port {address}:{port} {bump}
https_port {address}:{tls_port} tls-cert={certificate}
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
auth_param basic children 1 startup=1
acl known proxy_auth REQUIRED
acl blocked dstdomain -n .blocked.test
acl port_80 port 80
http_access deny !known
http_access deny blocked
http_access deny CONNECT port_80 {except_for}
http_access allow all
dns_nameservers {dns}
negative_dns_ttl 1 second
positive_dns_ttl 1 second
hosts_file none
logformat plain %rm %ru %>Hs %>st
access_log stdio:{folder}/access.log plain
cache_log {folder}/cache.log
strip_query_terms off
cache deny all
cache_mem 0
max_filedescriptors 4096
pid_filename none
pinger_enable off
netdb_filename none
visible_hostname proxy.corp.test
"""
_BUMP = """
sslcrtd_program /usr/lib/squid/security_file_certgen
sslcrtd_children 1 startup=1
tls_outgoing_options cafile={origins_ca}
acl first_step at_step SslBump1
ssl_bump peek first_step
ssl_bump bump all
"""


class Access(NamedTuple):
    """Squid logs this when a request or a tunnel is over. `received` is what it read from its client."""

    method: str
    target: str
    status: int
    received: int


class Squid:
    """It wants Basic authentication, and refuses names under blocked.test and, as by default, CONNECT to 80.

    With `inspects`, it decrypts every tunnel and signs with the CA whose certificate is `ca`.
    """

    def __init__(self, lab, *, inspects=False, connect_to_80=False):
        self.address, self.port, self.tls_port = lab.world.new_address(), PORT, PORT + 1
        self._folder = folder = lab.dir / f"squid-{next(_numbers)}"
        folder.mkdir()
        digest = lab.run("openssl", "passwd", "-apr1", "-stdin", input=PASSWORD, check=True).stdout
        (folder / "passwords").write_text(f"{USER}:{digest}")
        shutil.copy(lab.ca.issue(self.address, "proxy.corp.test").both, folder / "proxy.pem")
        bump, self.ca = "", folder / "ca.pem"
        if inspects:
            new_ca = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=Squid"
            lab.run(*new_ca.split(), "-keyout", folder / "ca.key", "-out", self.ca, check=True)
            bump = f"ssl-bump generate-host-certificates=on tls-cert={self.ca} tls-key={folder}/ca.key"
        config = _CONFIG.format(
            **vars(self),
            folder=folder,
            certificate=folder / "proxy.pem",
            bump=bump,
            dns=DNS,
            except_for="!all" if connect_to_80 else "",
        )
        (folder / "squid.conf").write_text(config + _BUMP.format(origins_ca=lab.ca.path) * inspects)
        for path in (folder, *folder.iterdir()):
            shutil.chown(path, "proxy")
        # Squid's shared memory must die with it, and must not clash with another Squid's.
        script = 'mount -t tmpfs tmpfs /dev/shm && exec squid -N -f "$0"'
        words = "unshare", "--mount", "sh", "-c", script, folder / "squid.conf"
        self.process = lab.world.serve(*words, port=self.tls_port)

    def url(self, password=PASSWORD, *, tls=False, host=None):
        scheme, port = ("https", self.tls_port) if tls else ("http", self.port)
        login = f"{USER}:{quote(password, safe='')}@" if password else ""
        return f"{scheme}://{login}{host or self.address}:{port}"

    @property
    def env(self):
        """These variables send an unenforced client through it."""
        return dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), self.url())

    @property
    def accesses(self):
        rows = (line.split() for line in (self._folder / "access.log").read_text().split("\n")[:-1])
        return [Access(row[0], row[1], int(row[2]), int(row[3])) for row in rows if "error:" not in row[1]]

    def wait_for(self, method, target):
        """Wait until it has logged such a request, and return the first."""
        found = lambda: [each for each in self.accesses if each[:2] == (method, target)]  # noqa: E731
        return wait_for(found, f"Squid to log {method} {target}")[0]


def route_only(lab, *addresses):
    """Take the node's default routes away, which leaves it no DNS either, and route just these addresses."""
    with lab.netlink() as ip:
        for default, gateway in network.default_routes(
            network.GATEWAY, lab.ipv6 and network.GATEWAY6
        ).items():
            ip.route("del", dst=default, gateway=gateway)
        for address in addresses:
            ip.route("add", dst=str(ip_network(address)), gateway=network.GATEWAY)


def behind_squid(lab, *, also_routed=(), **options):
    """Start a `Squid` with these options, and make it the node's `upstream_proxy` and its only way out."""
    squid = Squid(lab, **options)
    route_only(lab, squid.address, *also_routed)
    lab.configure(upstream_proxy=squid.url())
    return squid
