"""Start real servers in the lab, each with one worker."""

import os
import subprocess

from ebpf_egress.lab import Host, Lab

SMALL = "/small"
LARGE = "/large"
SMALL_BYTES = 1024
LARGE_BYTES = 64 << 20


def use_openssl_defaults(lab: Lab) -> None:
    """Call this before starting anything. A machine's openssl.cnf may prefer a curve that hides all else."""
    lab.env["OPENSSL_CONF"] = lab.world.env["OPENSSL_CONF"] = os.devnull


def nginx(lab: Lab, name: str, *, http2: bool = False, directives: str = "") -> str:
    """Serve SMALL and LARGE as `name` on ports 80 and 443 in the world, and return the address."""
    address = lab.world.place(name)
    issued = lab.ca.issue(name)
    lab.write(f"www{SMALL}", b"x" * SMALL_BYTES)
    lab.write(f"www{LARGE}", bytes(LARGE_BYTES))
    spools = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = lab.write(
        f"nginx-{name}.conf",
        f"""
        daemon off;
        master_process off;
        pid /run/nginx-{name}.pid;
        events {{ worker_connections 1000; }}
        http {{
            {" ".join(f"{spool}_temp_path /run/nginx-{spool};" for spool in spools)}
            access_log off;
            sendfile on;
            open_file_cache max=16;
            keepalive_requests 100000000;
            default_type text/plain;
            server {{
                listen {address}:80 backlog=4096;
                listen {address}:443 ssl {"http2" if http2 else ""} backlog=4096;
                ssl_protocols TLSv1.2 TLSv1.3;
                ssl_certificate {issued.certificate};
                ssl_certificate_key {issued.key};
                root {lab.dir}/www;
                location {SMALL}/ {{ try_files {SMALL} =404; }}
                {directives}
            }}
        }}
        """,
    )
    lab.world.serve("nginx", "-e", "stderr", "-c", config, port=443)
    return address


def haproxy(lab: Lab, sections: str, port: int, host: Host | None = None) -> subprocess.Popen[str]:
    """Start HAProxy on the node, or `host`, with these sections after our `global` and `defaults`."""
    head = "global\n nbthread 1\n maxconn 1100\ndefaults\n"
    timeouts = "".join(f" timeout {kind} 30s\n" for kind in ("connect", "client", "server"))
    config = lab.write(f"haproxy-{port}.cfg", f"{head}{timeouts}{sections}\n")
    return (host or lab).serve("haproxy", "-db", "-f", config, port=port)


def sni_proxy(lab: Lab, origin: str, alias: str = "proxy.example.test", port: int = 8443) -> str:
    """Start HAProxy on the node, splicing to `origin` those connections whose server name is `alias`.

    Returns the URL that reaches the origin through it.
    """
    lab.world.dns.set(alias, lab.address)
    sections = f"""
        listen tunnel
            mode tcp
            option splice-auto
            bind {lab.address}:{port}
            tcp-request inspect-delay 5s
            tcp-request content accept if {{ req.ssl_sni -i {alias} }}
            tcp-request content reject
            server origin {origin}:443
    """
    haproxy(lab, sections, port)
    return f"https://{alias}:{port}"
