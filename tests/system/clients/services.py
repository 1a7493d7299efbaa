"""Starts the servers that the real clients work against, each when it is first needed."""

import functools
import glob
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from ebpf_egress.lab import wait_for
from tests.support.model_api import ModelApi
from tests.system.clients import apps

WEB, PYPI, NPM, GIT, S3, MODEL, MCP, GRPC, SSH, DATABASE = (
    f"{name}.example.test"
    for name in ("www", "pypi", "npm", "git", "s3", "model", "mcp", "grpc", "ssh", "db")
)
_NGINX = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    {spools}
    access_log off;
    server {{
        listen {address}:443 ssl http2;
        ssl_certificate {both};
        ssl_certificate_key {both};
        client_max_body_size 0;
        gzip on; gzip_proxied any; gzip_types text/plain application/json;
        location / {{
            proxy_pass http://127.0.0.1:{port};
            proxy_http_version 1.1; proxy_buffering off; proxy_force_ranges on; proxy_read_timeout 300s;
            proxy_set_header Host $http_host;
            proxy_set_header X-Protocol $server_protocol;
        }}
    }}
}}
"""
_MCP_SERVER = """
import sys, uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("lab")

@server.tool()
async def count(to: int, context: Context) -> str:
    for step in range(to):
        await context.report_progress(step, to)
    return "x" * 100_000

app = server.streamable_http_app(host=sys.argv[1])
uvicorn.run(app, host=sys.argv[1], port=443, ssl_certfile=sys.argv[2], log_level="warning")
"""
_EMPTY_REPOSITORY = "rm -rf repo.git && git init -q --bare -b main repo.git"


class Services:
    """nginx terminates TLS and HTTP/2 for the web applications. The other servers face the client."""

    def __init__(self, lab):
        self._lab, self._world = lab, lab.world
        self._git = apps.GitHost(f"https://{GIT}", lab.dir, lab.env)
        self._start = functools.cache(self._start)

    def prepare(self, host):
        """Put a host's server in its first state, and return the list in which it will record requests."""
        if host in (GIT, SSH):
            self._lab.run("sh", "-c", _EMPTY_REPOSITORY, check=True)
            self._git.objects.clear()
        origin = self._start(host)
        requests = origin.requests if origin else []
        requests.clear()
        return requests

    def _start(self, host):
        address, folder = self._world.place(host), self._lab.dir / host
        folder.mkdir()
        own = {MCP: self._mcp, GRPC: self._grpc, SSH: self._ssh, DATABASE: self._postgres}
        if host in own:
            own[host](address, folder, self._lab.ca.issue(host))
            return None
        app = {
            WEB: apps.web_site(),
            PYPI: apps.python_index(),
            NPM: apps.npm_registry(f"https://{NPM}"),
            GIT: self._git,
            S3: apps.ObjectStore(),
            MODEL: ModelApi(key="placeholder", shell="echo used the shell >tool-output"),
        }[host]
        origin = self._world.http(None, 0, address="127.0.0.1", app=app)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        spools = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        both = self._lab.ca.issue(host).both
        config = _NGINX.format(folder=folder, spools=spools, address=address, both=both, port=origin.port)
        (folder / "nginx.conf").write_text(config)
        self._world.serve("nginx", "-e", "stderr", "-c", folder / "nginx.conf", port=443)
        return origin

    def _mcp(self, address, folder, issued):
        self._world.serve(sys.executable, "-c", _MCP_SERVER, address, issued.both, port=443)

    def _grpc(self, address, folder, issued):
        def chat(words, context):
            yield from words
            context.set_trailing_metadata([("note", dict(context.invocation_metadata())["note"])])

        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
            "Chat": grpc.stream_stream_rpc_method_handler(chat),
            "Fail": grpc.unary_unary_rpc_method_handler(
                lambda _, c: c.abort(grpc.StatusCode.ABORTED, "café")
            ),
        }
        server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("lab", methods)])
        pair = (issued.key.read_bytes(), issued.certificate.read_bytes())
        with self._world.entered():
            server.add_secure_port(f"{address}:443", grpc.ssl_server_credentials([pair]))
            server.start()
        self._lab.site.cleanup.callback(lambda: server.stop(0).wait())

    def _ssh(self, address, folder, issued):
        """The server is Dropbear, whose package starts no service. It gets a user list of its own."""
        script = f"""
            mkdir -m 700 .ssh
            ssh-keygen -q -t ed25519 -N "" -f key && cp key.pub .ssh/authorized_keys
            echo {SSH} $(dropbearkey -t ed25519 -f host-key | grep ^ssh-) >known_hosts
            echo git:x:0:0::{folder}:/bin/sh >passwd
        """
        self._world.run("sh", "-ec", script, cwd=folder, check=True)
        script = f"mount --bind passwd /etc/passwd && exec dropbear -FEs -r host-key -P pid -p {address}:22"
        self._world.serve("unshare", "--mount", "sh", "-c", script, cwd=folder, port=22)

    def _postgres(self, address, folder, issued):
        programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
        shutil.copy(issued.both, folder / "tls.pem")
        for path in (folder, folder / "tls.pem"):
            shutil.chown(path, "postgres")
        script = f"""
            chmod 600 tls.pem
            {programs}/initdb --no-sync --auth=trust data
            echo hostssl all all all trust >data/pg_hba.conf
            exec {programs}/postgres -D data -h {address} -k {folder} -c fsync=off -c ssl=on \
                -c ssl_cert_file=../tls.pem -c ssl_key_file=../tls.pem
        """
        # Its shared memory must die with it.
        private = (
            "unshare",
            "--ipc",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs tmpfs /dev/shm && exec "$@"',
            "sh",
        )
        as_postgres = ("setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups")
        self._world.serve(*private, *as_postgres, "sh", "-ec", script, cwd=folder, port=5432)
        wait_for(lambda: self._world.run("pg_isready", "-h", folder).returncode == 0, "PostgreSQL", 60)
