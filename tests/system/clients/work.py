"""This is the work that each real client does in the differential suite, and what it must print."""

import hashlib
import shlex
import sys
from typing import NamedTuple

from tests.support.model_api import ANSWER
from tests.support.real_clients import UV, model_turn
from tests.system.clients.apps import BLOB
from tests.system.clients.services import DATABASE, GIT, GRPC, MCP, MODEL, NPM, PYPI, S3, SSH, WEB

DIGEST = hashlib.sha256(BLOB).hexdigest()
READS = {"methods": ["GET", "HEAD"]}
WRITES = {"methods": ["GET", "HEAD", "POST", "PUT", "DELETE"], "justification": "test"}


class Work(NamedTuple):
    """`script` runs in a new home, which has BLOB in the file `blob`. $LAB is the lab's folder.

    `inspected` has the keys that make its rule an inspected one. Work on a `tcp_port` has no such rule.
    """

    host: str
    script: str
    prints: str
    inspected: dict | None = None
    tcp_port: int | None = None


def _python(code):
    return shlex.join([sys.executable, "-c", code])


def _curl(version):
    script = f"""
        get() {{ path=$1; shift; curl -sS {version} "$@" https://{WEB}$path; }}
        get /moved -L -w ' %{{http_version}}\\n'
        get /blob | sha256sum
        get /blob -r 1000-1999 | wc -c
        get /text --compressed | wc -l
        get /blob -I -o /dev/null -w '%header{{content-length}}\\n'
        get /echo --data-binary @blob -H 'Expect: 100-continue' | sha256sum
        get /echo -T - <blob | sha256sum
        get /echo -F file=@blob | grep -ac 'filename="blob"'
        get /login -c jar; get /cookie -b jar -w '\\n'
        get /absent -w ' %{{http_code}}\\n'
        get '/hello?[1-30]' --parallel --no-progress-meter | wc -c
    """
    number = version.removeprefix("--http")
    prints = (
        f"hello {number} {DIGEST} - 1000 10000 {len(BLOB)} {DIGEST} - {DIGEST} - 1 session=7 absent 404 150"
    )
    return Work(WEB, script, prints, WRITES)


def _git(url, setup):
    """The pack is over git's `http.postBuffer`, so over HTTP it goes in chunks.

    Debian 12's git can hang on such a push by HTTP/2, unenforced too, so the push uses HTTP/1.1.
    """
    return f"""
        export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
        git config --global user.name a; git config --global user.email a@example.test
        git init -q -b main mine; cd mine
        {setup}
        cp ../blob packed; cat ../blob ../blob >large.bin
        git add .; git commit -q -m first; git -c http.version=HTTP/1.1 push -q {url} main >&2
        cd; git clone -q {url} copy >&2; cd copy
        head -c {len(BLOB)} large.bin | sha256sum; sha256sum <packed; git log --format=%s
    """


def _browser(program):
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking"
    script = f"{program} {flags} --dump-dom https://{WEB}/page | sed -n 's/.*<p>\\(.*\\)<.p>.*/\\1/p'"
    return Work(WEB, script, f"hello posted true {len(BLOB)} 100 session=7 404", WRITES)


def _model(client, then="", prints=""):
    turn = shlex.join(map(str, model_turn(client, f"https://{MODEL}")))
    return Work(MODEL, f"{turn}\n{then}", f"{ANSWER} {prints}", WRITES | {"credential": "own"})


_BOTO3 = f"""
import boto3, hashlib, io
from boto3.s3.transfer import TransferConfig
login = dict(aws_access_key_id="a", aws_secret_access_key="b", region_name="us-east-1")
s3 = boto3.client("s3", endpoint_url="https://{S3}", **login)
blob = open("blob", "rb").read()
s3.put_object(Bucket="b", Key="a dir/café+1", Body=b"hello")
print(s3.get_object(Bucket="b", Key="a dir/café+1")["Body"].read().decode())
parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
s3.upload_fileobj(io.BytesIO(bytes(5 << 20) + blob), "b", "large", Config=parts)
print(s3.head_object(Bucket="b", Key="large")["ContentLength"])
end = s3.get_object(Bucket="b", Key="large", Range="bytes=5242880-")
print(hashlib.sha256(end["Body"].read()).hexdigest())
s3.delete_object(Bucket="b", Key="large")
try:
    s3.get_object(Bucket="b", Key="large")
except s3.exceptions.NoSuchKey:
    print("gone")
"""
_MCP = f"""
import asyncio, mcp
async def main(mode):
    steps = []
    async def progress(step, *_):
        steps.append(int(step))
    async with mcp.Client("https://{MCP}/mcp", mode=mode) as client:
        result = await client.call_tool("count", dict(to=3), progress_callback=progress)
        print(*[tool.name for tool in (await client.list_tools()).tools], len(result.content[0].text), *steps)
for mode in "auto", "legacy":
    asyncio.run(main(mode))
"""
_GRPC = f"""
import grpc, hashlib, queue
channel = grpc.secure_channel("{GRPC}", grpc.ssl_channel_credentials())
print(hashlib.sha256(channel.unary_unary("/lab/Echo")(open("blob", "rb").read())).hexdigest())
words = queue.Queue()
answers = channel.stream_stream("/lab/Chat")(iter(words.get, None), metadata=[("note", "kept")])
for word in b"one", b"two":
    words.put(word)
    print(next(answers).decode())
words.put(None)
print(list(answers), dict(answers.trailing_metadata())["note"])
error = channel.unary_unary("/lab/Fail").future(b"").exception()
print(error.code().name, error.details())
"""
_PSQL = f"""
    export PGSSLMODE=verify-full PGSSLROOTCERT=$LAB/lab-ca/ca.pem
    seq 100000 | psql -qAt -h {DATABASE} -U postgres \
        -c 'create temp table t (n int)' -c '\\copy t from pstdin' -c 'select sum(n) from t' \
        -c '\\copy t to rows'
    wc -l <rows
"""
_SSH = f'export GIT_SSH_COMMAND="ssh -F none -i $LAB/{SSH}/key -o UserKnownHostsFile=$LAB/{SSH}/known_hosts"'
_INSTALLED = f"--index-url https://{PYPI}/simple --target lib tiny; sha256sum <lib/heavy/data"
_CLONED = f"{DIGEST} - {DIGEST} - first"

WORK = {
    "curl": _curl("--http2"),
    "curl-http1": _curl("--http1.1"),
    "git-lfs": Work(
        GIT,
        _git(f"https://{GIT}/repo.git", "git lfs install >&2; git lfs track '*.bin' >&2")
        + "git lfs ls-files -n",
        f"{_CLONED} large.bin",
        WRITES,
    ),
    "git-ssh": Work(SSH, _git(f"git@{SSH}:$LAB/repo.git", _SSH), _CLONED, tcp_port=22),
    "pip": Work(
        PYPI,
        f"/usr/bin/python3 -m pip install -q --disable-pip-version-check {_INSTALLED}",
        f"{DIGEST} -",
        READS,
    ),
    "uv": Work(PYPI, f"{UV} pip install -q --python /usr/bin/python3 {_INSTALLED}", f"{DIGEST} -", READS),
    "npm": Work(
        NPM,
        f"npm install --prefix . --no-update-notifier --registry https://{NPM} tiny@1 >&2\n"
        "sha256sum <node_modules/@lab/heavy/data",
        f"{DIGEST} -",
        WRITES,
    ),
    "boto3": Work(S3, _python(_BOTO3), f"hello {6 << 20} {DIGEST} gone", WRITES | {"credential": "own"}),
    "openai": _model("openai"),
    "anthropic": _model("anthropic"),
    "anthropic-node": _model("anthropic-node"),
    "claude": _model("claude", "cat tool-output", "used the shell"),
    "mcp": Work(MCP, _python(_MCP), "count 100000 0 1 2 " * 2, WRITES),
    "grpc": Work(GRPC, _python(_GRPC), f"{DIGEST} one two [] kept ABORTED café", WRITES),
    "psql": Work(DATABASE, _PSQL, "5000050000 100000", tcp_port=5432),
    "chromium": _browser("chromium"),
    "headless-shell": _browser("chromium-headless-shell"),
}
