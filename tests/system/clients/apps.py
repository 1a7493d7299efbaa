"""These web applications stand in for a file server, two package registries, a git host and S3."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import threading
import zipfile
import zlib
from urllib.parse import parse_qs

from ebpf_egress.lab import Reply

BLOB = hashlib.shake_128(b"blob").digest(1 << 20)
BINARY, HTML = {"Content-Type": "application/octet-stream"}, {"Content-Type": "text/html"}
PAGE = """<!DOCTYPE html><link rel="icon" href="data:,">
<p></p><img src="/wait"><script src="/script.js"></script>"""
SCRIPT = """
(async () => {
  const text = async (...request) => (await fetch(...request)).text();
  const form = new FormData();
  form.append("file", new Blob(["from a form"]), "a.txt");
  const results = [
    await text("/moved"),
    await text("/echo", { method: "POST", body: "posted" }),
    (await text("/echo", { method: "POST", body: form })).includes("from a form"),
    (await (await fetch("/blob")).arrayBuffer()).byteLength,
    (await Promise.all([...Array(20).keys()].map(n => text(`/hello?${n}`)))).join("").length,
    await text("/login") + await text("/cookie"),
    (await fetch("/absent")).status,
  ];
  document.querySelector("p").textContent = results.join(" ");
})().catch(error => document.querySelector("p").append(error)).finally(() => fetch("/done"));
"""


def web_site():
    """A browser prints a page once it has loaded, so the page's image is held until its script is done."""
    done = threading.Event()

    def answer(request):
        if request.path == "/page":
            done.clear()
        elif request.path == "/done":
            done.set()
        elif request.path == "/wait":
            done.wait(300)
        return _page(request)

    return answer


def _page(request):
    replies = {
        "/hello": Reply(b"hello"),
        "/moved": Reply(b"", 302, {"Location": "/hello"}),
        "/blob": Reply(BLOB, headers=BINARY),
        "/text": Reply(iter([b"a line of text\n" * 1000] * 10)),
        "/echo": Reply(request.body, headers=BINARY),
        "/login": Reply(b"", headers={"Set-Cookie": "session=7"}),
        "/cookie": Reply(request.headers.get("Cookie", "none").encode()),
        "/page": Reply(PAGE.encode(), headers=HTML),
        "/script.js": Reply(SCRIPT.encode(), headers={"Content-Type": "text/javascript"}),
    }
    return replies.get(request.path.partition("?")[0], Reply(b"absent", 404))


def _files(replies):
    return lambda request: replies.get(request.path, Reply(b"", 404))


def _json(document, kind="application/json"):
    return Reply(json.dumps(document).encode(), headers={"Content-Type": kind})


def python_index():
    """`tiny` needs `heavy`, which holds BLOB."""
    replies = {}
    for name, needs, data in ("tiny", "Requires-Dist: heavy\n", b""), ("heavy", "", BLOB):
        wheel, info, file = io.BytesIO(), f"{name}-1.dist-info", f"{name}-1-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{name}/data", data)
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
            archive.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            archive.writestr(f"{info}/RECORD", "")
        link = f'<a href="/files/{file}#sha256={hashlib.sha256(wheel.getvalue()).hexdigest()}">{file}</a>'
        replies[f"/simple/{name}/"] = Reply(f"<!DOCTYPE html>{link}".encode(), headers=HTML)
        replies[f"/files/{file}"] = Reply(wheel.getvalue(), headers=BINARY)
    return _files(replies)


def npm_registry(url):
    """`tiny` needs `@lab/heavy`, which holds BLOB."""
    replies = {"/-/npm/v1/security/advisories/bulk": _json({})}
    for name, needs, data in ("tiny", {"@lab/heavy": "1"}, b""), ("@lab/heavy", {}, BLOB):
        manifest, tarball = {"name": name, "version": "1.0.0", "dependencies": needs}, io.BytesIO()
        with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
            for file, content in ("package.json", json.dumps(manifest).encode()), ("data", data):
                member = tarfile.TarInfo(f"package/{file}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        digest = base64.b64encode(hashlib.sha512(tarball.getvalue()).digest()).decode()
        manifest["dist"] = {"tarball": f"{url}/{name}/-/1.tgz", "integrity": f"sha512-{digest}"}
        replies[f"/{name.replace('/', '%2f')}"] = _json({"name": name, "versions": {"1.0.0": manifest}})
        replies[f"/{name}/-/1.tgz"] = Reply(tarball.getvalue(), headers=BINARY)
    return _files(replies)


class GitHost:
    """It serves the repositories in `root` with `git http-backend`, and Git LFS's batch API beside them."""

    def __init__(self, url, root, env, storage=None):
        """LFS objects are uploaded to `url`, and downloaded from `storage`."""
        self._places = {"upload": url, "download": storage or url}
        self._env = env | {"GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1"}
        self.objects = {}

    def __call__(self, request):
        path, _, query = request.path.partition("?")
        if path.endswith("/info/lfs/objects/batch"):
            return self._batch(json.loads(request.body))
        if "/info/lfs/" in path:
            return Reply(b"", 404)
        if path.startswith("/objects/"):
            if request.method == "PUT":
                self.objects[path] = request.body
            return Reply(self.objects[path] if request.method == "GET" else b"", headers=BINARY)
        variables = {
            "HTTP_" + name.upper().replace("-", "_"): value for name, value in request.headers.items()
        }
        variables |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.method}
        variables |= {"CONTENT_TYPE": request.headers.get("Content-Type", ""), "REMOTE_USER": "agent"}
        output = subprocess.check_output(
            ["git", "http-backend"], input=request.body, env=self._env | variables
        )
        head, _, body = output.partition(b"\r\n\r\n")
        return Reply(body, headers=dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def _batch(self, call):
        place = self._places[call["operation"]]
        objects = [
            each | {"actions": {call["operation"]: {"href": f"{place}/objects/{each['oid']}"}}}
            for each in call["objects"]
        ]
        return _json({"transfer": "basic", "objects": objects}, "application/vnd.git-lfs+json")


class ObjectStore:
    """It has enough of S3 for whole and multipart uploads, and checks the CRC in an `aws-chunked` trailer."""

    def __init__(self):
        self._objects, self._parts = {}, {}

    def __call__(self, request):
        path, _, query = request.path.partition("?")
        query = parse_qs(query, keep_blank_values=True)
        if "uploads" in query:
            self._parts = {}
            return Reply(
                b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
            )
        if request.method == "POST":
            self._objects[path] = b"".join(part for _, part in sorted(self._parts.items()))
            return Reply(b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
        if request.method == "PUT":
            if (body := self._decode(request)) is None:
                return Reply(b"<Error><Code>BadDigest</Code></Error>", 400)
            if "partNumber" in query:
                self._parts[int(query["partNumber"][0])] = body
            else:
                self._objects[path] = body
            return Reply(b"", headers={"ETag": '"1"'})
        if request.method == "DELETE":
            del self._objects[path]
            return Reply(b"")
        if path not in self._objects:
            return Reply(b"<Error><Code>NoSuchKey</Code></Error>", 404)
        return Reply(self._objects[path], headers=BINARY)

    def _decode(self, request):
        if "aws-chunked" not in request.headers.get("Content-Encoding", ""):
            return request.body
        stream, body = io.BytesIO(request.body), b""
        while size := int(stream.readline(), 16):
            body += stream.read(size)
            stream.readline()
        checksum = b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(body).to_bytes(4))
        return body if stream.readline().strip() == checksum else None
