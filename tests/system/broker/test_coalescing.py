"""Stock Chromium meets a tunnel and an inspected host on one nginx, which has one certificate for both.

Given the same address for both, it sends the inspected host's requests down the tunnel's HTTP/2 connection.
"""

import base64
import json
import ssl
from typing import NamedTuple

import pytest

from ebpf_egress.lab import Lab, wait_for
from tests.support.contracts import contract_flags

CHROMIUM = ("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--virtual-time-budget=5000")
PAGE = """<body><script>
(async () => {
    const attempt = (method) => fetch("https://api." + location.host.slice(4) + "/pub/record", {method})
        .then((response) => response.status, (error) => error.name);
    document.body.append([await attempt("POST"), await attempt("GET")].join(" "));
})()
</script>"""
SERVER = """
    server {
        listen %(address)s:80;
        listen %(address)s:443 ssl http2;
        root %(root)s;
        add_header Access-Control-Allow-Origin * always;
        location /to-api { return 302 https://api.%(domain)s/pub/page.html; }
        location /pub/to-www { return 302 https://www.%(domain)s/to-api; }
        location /pub/to-page { return 302 https://www.%(domain)s/pub/page.html; }
        location /pub/record { return 200 "record"; }
    }
"""
# Each route leads to the inspected host's page, through the tunnel.
FIRST_VISITS = {"tunnel": "https://www.{}/to-api", "inspected": "http://api.{}/pub/to-www"}


class Site(NamedTuple):
    domain: str
    address: str


@pytest.fixture(scope="module")
def lab():
    with Lab(broker_workers=1) as lab:
        (lab.credentials_dir / "token").write_text("s3cret")
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@pytest.fixture(scope="module")
def sites(lab):
    """Serve www and api under three domains, each of which has one address."""
    addresses = {
        "ipv4": lab.world.new_address(),
        "ipv6": lab.world.new_address(6),
        "private": lab.world.private,
    }
    sites = {kind: Site(f"{kind}.test", address) for kind, address in addresses.items()}
    servers = ""
    for domain, address in sites.values():
        lab.world.dns.set(f"*.{domain}", address)
        listened = f"[{address}]" if ":" in address else address
        servers += SERVER % {"address": listened, "domain": domain, "root": lab.dir / "www"}
    issued = lab.ca.issue(*(f"*.{site.domain}" for site in sites.values()))
    lab.write("www/pub/page.html", PAGE)
    spools = "".join(f"{s}_temp_path /run/{s};" for s in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"""
        daemon off; master_process off; pid /run/nginx.pid; events {{}}
        http {{
            {spools}
            types {{ text/html html; }}
            log_format brief "$request_method $host$uri $server_protocol $ssl_server_name "
                             "$http_authorization";
            access_log {lab.dir}/access.log brief;
            ssl_certificate {issued.certificate};
            ssl_certificate_key {issued.key};
            {servers}
        }}
    """
    lab.world.serve("nginx", "-e", "stderr", "-c", lab.write("nginx.conf", config), port=443)
    return sites


@pytest.fixture
def served(lab, sites):
    """Give a function that returns what nginx has served for a path during this test."""
    log = lab.dir / "access.log"
    start = log.stat().st_size
    return lambda path: [line for line in log.read_text()[start:].splitlines() if f"{path} " in line]


def flags_for(lab, site):
    networks = {"networks": [f"{site.address}/32"]} if site.address == lab.world.private else {}
    rules = [
        {"destination": f"www.{site.domain}"},
        {"destination": f"https://api.{site.domain}/pub", "credential": "token", "id": "records"},
        {"destination": f"http://api.{site.domain}/pub"},
    ]
    return contract_flags(lab, *(rule | networks for rule in rules), budget={"credentials": ["token"]})


def browser_command(lab, run, url):
    (home := lab.scratch / run).mkdir()
    home.chmod(0o777)
    return "env", f"HOME={home}", *CHROMIUM, "--dump-dom", url


def browse_under_run(lab, run, flags, url):
    command = browser_command(lab, run, url)
    return lab.egress("run", "--id", run, "--user", "nobody", *flags, "--", *command, timeout=170)


def browse_behind_interface(lab, run, flags, url):
    """The guest trusts the node's CA as an image would, by a managed policy."""
    roots = lab.egress("ca", check=True).stdout, lab.ca.path.read_text()
    policy = {"CACertificates": [base64.b64encode(ssl.PEM_cert_to_DER_cert(pem)).decode() for pem in roots]}
    lab.write("chromium/policies/managed/roots.json", json.dumps(policy))
    guest = lab.guest()
    lab.egress("attach", "--id", run, "--interface", guest.interface, *flags, check=True)
    with_policy = "unshare", "--mount", "sh", "-c", 'mount --bind chromium /etc/chromium && exec "$@"', "sh"
    as_nobody = "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"
    done = guest.run(*with_policy, *as_nobody, *browser_command(lab, run, url), timeout=170)
    lab.egress("finish", run, check=True)
    return done


@pytest.mark.parametrize(
    ("browse", "kind", "first"),
    [
        (browse_under_run, "ipv4", "tunnel"),
        (browse_under_run, "ipv6", "inspected"),
        (browse_behind_interface, "ipv4", "inspected"),
        (browse_behind_interface, "ipv6", "tunnel"),
    ],
)
def test_chromium_cannot_go_round_an_inspected_rule(lab, sites, served, browse, kind, first):
    site, run = sites[kind], f"{browse.__name__}-{kind}-{first}"
    api, www = f"api.{site.domain}", f"www.{site.domain}"
    done = browse(lab, run, flags_for(lab, site), FIRST_VISITS[first].format(site.domain))

    assert wait_for(lambda: served("/pub/record")) == [f"GET {api}/pub/record HTTP/2.0 {api} Bearer s3cret"]
    assert served("/to-api") == [f"GET {www}/to-api HTTP/2.0 {www} -"]
    assert "403 200</body>" in done.stdout, done.stderr
    denied, allowed = lab.events(run_id=run, event="decision", path="/pub/record")
    assert (denied["method"], denied["reason"]) == ("POST", "method-not-allowed")
    assert (allowed["rule"], allowed["credential"]) == ("records", "token")
    assert allowed["destination"] == {"host": api, "ip": site.address, "port": 443}
    named = {
        event["destination"]["ip"]
        for event in lab.events(run_id=run, event="decision")
        if event["destination"]["host"] in (api, www)
    }
    assert named <= {site.address, None}
    totals = lab.wait_event(run_id=run, event="run_ended")["destinations"]
    assert sorted(row["host"] for row in totals if row["port"] == 443) == [api, www]


@pytest.mark.parametrize(
    ("kind", "url"),
    [("ipv4", "https://www.{}/pub/page.html"), ("private", "http://api.{}/pub/to-page")],
    ids=["to-a-synthetic-address", "from-a-synthetic-address"],
)
def test_a_page_may_still_fetch_from_its_neighbour(lab, sites, served, kind, url):
    """Chromium stops a public page from fetching from a private address, so the two must stay alike."""
    site = sites[kind]
    done = browse_under_run(lab, f"fetch-{kind}", flags_for(lab, site), url.format(site.domain))
    # The page cannot read the broker's 403, which has no CORS header.
    assert "TypeError 200</body>" in done.stdout, done.stderr
    assert wait_for(lambda: served("/pub/record"))[0].startswith("GET ")
