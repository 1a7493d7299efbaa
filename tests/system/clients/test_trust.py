"""Clients trust the node's CA beside the roots that they had, and the log names one that does not."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from ebpf_egress.lab import Authority, Lab, wait_for
from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY
from tests.support.runc import Container

INSPECTED, PRIVATE = "https://api.test/v1/", "https://private.test/"
RULES = {"id": "api", "destination": INSPECTED}, {"id": "private", "destination": "private.test"}
FETCH = "for (const url of process.argv.slice(1)) console.log(await (await fetch(url)).text())"
NODE = ["node", "--input-type=module", "-e", FETCH]
URLOPEN = """
import ssl, sys, urllib.request
context = ssl.create_default_context(cafile={})
for url in sys.argv[1:]:
    print(urllib.request.urlopen(url, context=context).read().decode())
"""
GRPC = """
import grpc
grpc.secure_channel("api.test", grpc.ssl_channel_credentials()).unary_unary("/v1/")(b"")
"""
FEDORA_BUNDLE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"


@pytest.fixture(scope="module")
def site():
    """The tunnel's origin has a certificate from `own_ca`, of which the node knows nothing."""
    with Lab() as lab:
        lab.own_ca = Authority(lab.dir / "own-ca", "The caller's CA")
        lab.world.https("api.test")
        lab.world.https("private.test", context=lab.own_ca.server_context("private.test"))
        lab.write("contracts/intake.yaml", json.dumps({"version": 1, "agent": "tester", "rules": RULES}))
        lab.start_daemon()
        yield lab


def run(lab, *command, user="nobody", **variables):
    run_id = f"r-{os.urandom(4).hex()}"
    flags = ("--id", run_id, "--user", user, *contract_flags(lab, *RULES))
    done = lab.egress(
        "run", *flags, "--", *command, env={k: str(v) for k, v in variables.items()}, timeout=120
    )
    done.id = run_id
    return done


@pytest.mark.parametrize(
    ("variable", "command"),
    [
        ("NODE_EXTRA_CA_CERTS", NODE),
        ("CURL_CA_BUNDLE", ["curl", "-sS"]),
        ("SSL_CERT_FILE", ["/usr/bin/python3", "-c", URLOPEN.format(None)]),
    ],
)
def test_the_callers_roots_are_kept_beside_ours(site, variable, command):
    assert run(site, *command, PRIVATE).returncode != 0
    done = run(site, *command, INSPECTED, PRIVATE, **{variable: site.own_ca.path})
    assert done.stdout.split() == ["ok", "ok"], done.stderr


def test_only_certificates_are_taken_from_the_callers_file(site):
    text = b"\xef\xbb\xbf" + site.own_ca.path.read_bytes() + site.own_ca.issue("a.test").key.read_bytes()
    saved = site.write("saved-on-windows.pem", text.replace(b"\n", b"\r\n"))
    done = run(site, "sh", "-c", f'curl -sS {PRIVATE} && cat "$CURL_CA_BUNDLE"', CURL_CA_BUNDLE=saved)
    assert done.stdout.startswith("ok\n") and "PRIVATE KEY" not in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.pem", "No such file"),
        ("secret.pem", "Permission denied"),
        ("node.yaml", "not a regular file"),
    ],
)
def test_a_file_that_the_command_could_not_read_is_left_out_with_a_warning(site, name, cause):
    site.write("secret.pem", site.own_ca.path.read_bytes(), 0o600)
    done = run(site, "curl", "-sS", INSPECTED, PRIVATE, CURL_CA_BUNDLE=site.dir / name)
    assert done.stdout == "ok\n"
    assert f"the roots in CURL_CA_BUNDLE are left out: {site.dir / name}: {cause}" in done.stderr


def test_certifi_has_our_roots_beside_its_own_and_stays_replaceable(site):
    import certifi

    library = site.scratch / "library"
    shutil.copytree(Path(certifi.__file__).parent, library / "certifi")
    with (library / "certifi/cacert.pem").open("ab") as roots:
        roots.write(site.own_ca.path.read_bytes())
    (library / "sitecustomize.py").write_text("print('theirs')")
    code = "import certifi" + URLOPEN.format("certifi.where()") + "print(sys.path[1])"
    script = f'"$0" -c "$1" {INSPECTED} {PRIVATE} && rm -r {library}'
    done = run(site, "sh", "-c", script, sys.executable, code, user="root", PYTHONPATH=library)
    assert done.stdout.split() == ["theirs", "ok", "ok", str(library)], done.stderr
    assert not library.exists()


def test_the_headless_shell_needs_no_home(site):
    done = run(site, "chromium-headless-shell", "--no-sandbox", "--dump-dom", INSPECTED)
    assert ">ok\n<" in done.stdout, done.stderr


@pytest.mark.parametrize("client", ["curl", "python", "node", "grpc"])
def test_a_client_that_rejects_our_ca_gets_a_reason_and_a_remedy(site, client):
    command = {
        "curl": ["curl", "--cacert", site.ca.path, INSPECTED],
        "python": [sys.executable, "-c", URLOPEN.format(repr(str(site.ca.path))), INSPECTED],
        "node": ["env", "-u", "NODE_EXTRA_CA_CERTS", f"SSL_CERT_FILE={site.ca.path}", *NODE, INSPECTED],
        "grpc": ["env", f"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH={site.ca.path}", sys.executable, "-c", GRPC],
    }[client]
    done = run(site, *command, user="root")
    assert done.returncode != 0
    event = site.wait_event(run_id=done.id, decision="deny", layer="tls")
    assert (event["reason"], event["destination"]["host"]) == ("certificate-rejected", "api.test")
    assert "the broker's certificate" in event["cause"] and "ebpf-egress ca" in event["remedy"]
    row = site.status(done.id)["failed"][0]
    assert (row["reason"], row["cause"], row["remedy"]) == (event["reason"], event["cause"], event["remedy"])


def test_a_host_with_only_fedoras_bundle(make_lab):
    lab = make_lab(upstream_ca=None)
    lab.world.https("api.test"), lab.world.https("private.test")
    layout = f"""
        mkdir -p /run/etc/upper /run/etc/work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
        rm -rf /etc/resolv.conf /etc/ssl/certs /etc/ssl/cert.pem /etc/pki
        cp {lab.resolv_conf} /etc/resolv.conf
        mkdir -p /etc/pki/ca-trust/source/anchors
        install -D -m 644 {lab.ca.path} {FEDORA_BUNDLE}
    """
    lab.run("sh", "-ec", layout, check=True)
    script = (
        f"curl -sS {INSPECTED} {PRIVATE} && curl -sS --cacert /etc/pki/ca-trust/source/anchors/* {INSPECTED}"
    )
    done = run(lab, "sh", "-c", script)
    assert done.stdout.split() == ["ok"] * 3, done.stderr


def debian_container(site, script, *roots):
    """This container has an /etc and a /usr/local of its own, and its image trusts `roots`."""
    box = Container(site, "sh", "-ec", script, annotations={"ebpf-egress/contract": "intake"}, wrapped=True)
    shared = [f"/usr/{name}" for name in os.listdir("/usr") if name != "local"] + ["/etc/alternatives"]
    mounts = [mount for mount in box.spec["mounts"] if mount["destination"] not in ("/etc", "/usr")]
    binds = [
        {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]} for path in shared
    ]
    box.spec["mounts"] = mounts + binds
    box.image = site.inside(f"{box.bundle}/rootfs")
    (box.image / "usr/local/share/ca-certificates").mkdir(parents=True)
    (box.image / "etc/ca-certificates.conf").write_text("# Only local roots.\n")
    (box.image / "etc/ssl/certs/ca-certificates.crt").write_bytes(
        b"".join(root.read_bytes() for root in roots)
    )
    shutil.copy(site.resolv_conf, box.image / "etc/resolv.conf")
    return box


def output_of(box):
    box.start()
    wait_for(lambda: box.status == "stopped", "the container to exit", 60)
    return box.output


def test_update_ca_certificates_works_in_a_container_and_keeps_our_roots(site):
    script = f"""
        curl -s {PRIVATE} || echo untrusted
        cp {site.own_ca.path} /usr/local/share/ca-certificates/own.crt
        update-ca-certificates >/tmp/said 2>&1 || cat /tmp/said
        curl -sS {INSPECTED} {PRIVATE}
        env -i curl -sS {INSPECTED} {PRIVATE}
    """
    box = debian_container(site, script, site.ca.path)
    assert output_of(box).split() == ["untrusted", *["ok"] * 4]
    assert (box.image / "etc/ssl/certs/ca-certificates.crt").read_bytes() == site.ca.path.read_bytes()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_container_keeps_the_roots_of_its_image(site, read_only):
    box = debian_container(
        site, f"curl -sS {INSPECTED} {PRIVATE}; env -i curl -sS {PRIVATE}", site.own_ca.path
    )
    box.spec["root"]["readonly"] = read_only
    assert output_of(box).split() == ["ok"] * 3


def test_a_container_keeps_the_roots_that_its_variable_names_through_a_link(site):
    box = debian_container(site, f"curl -sS {INSPECTED} {PRIVATE}", site.ca.path)
    shutil.copy(site.own_ca.path, box.image / "etc/own.pem")
    (box.image / "etc/link.pem").symlink_to("/../etc/own.pem")
    box.spec["process"]["env"].append("CURL_CA_BUNDLE=/etc/link.pem")
    assert output_of(box).split() == ["ok"] * 2


def test_under_selinux_the_stores_get_the_type_of_the_containers_mounts(lab):
    lab.start_daemon()
    lab.write("contracts/intake.yaml", json.dumps({"version": 1, "agent": "tester", "rules": RULES}))
    box = debian_container(lab, "true", lab.ca.path)
    box.spec["linux"]["mountLabel"] = "system_u:object_r:container_file_t:s0:c1,c2"
    spec = json.loads(lab.run(*box.hook, input=json.dumps(box.spec), check=True).stdout)
    ours = [mount["source"] for mount in spec["mounts"] if mount["source"].startswith(f"{lab.state_dir}/")]
    labels = {os.getxattr(source, "security.selinux").rstrip(b"\0") for source in ours}
    assert labels == {b"system_u:object_r:container_file_t:s0"}
    assert (
        json.loads(lab.run(*box.hook, input=json.dumps(spec), check=True).stdout)["mounts"] == spec["mounts"]
    )


def test_the_set_up_keeps_the_callers_variables_by_naming_them_to_sudo(site):
    rules = site.write("sudoers", "Defaults !fqdn\nnobody ALL=(root) NOPASSWD: ALL\n", 0o440)
    script = site.write("as-root.sh", (REPOSITORY / "scripts/as-root.sh").read_bytes(), 0o755)
    lend = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/sudoers && exec "$@"', rules)
    command = ("setpriv", "--reuid=nobody", script, "sh", "-c", "id -u; echo $PIP_INDEX_URL")
    done = site.run(*lend, *command, env={"PIP_INDEX_URL": "https://mirror.test/a,b"})
    assert done.stdout.split() == ["0", "https://mirror.test/a,b"], done.stderr
