"""Real MinIO verifies the signatures that the broker makes for clients that hold only placeholders."""

import base64
import hashlib
import json
import secrets
import subprocess
import sys
import zlib

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from ebpf_egress.lab import Reply, wait_for
from tests.support.paths import REPOSITORY
from tests.system.broker.helpers import WRITES

HOST, URL = "s3.example.test", "https://s3.example.test:9000"
VARIABLES = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
KEYS = {"Version": 1, "AccessKeyId": "lab-admin-key-0123", "SecretAccessKey": secrets.token_urlsafe(27)}
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": URL,
}

WORK = """
import boto3, hashlib, io, random, urllib.request
from botocore.config import Config
from botocore.exceptions import ClientError

def status(call, **args):
    try:
        return call(**args)["ResponseMetadata"]["HTTPStatusCode"]
    except ClientError as error:
        return error.response["ResponseMetadata"]["HTTPStatusCode"]

s3, data, back = boto3.client("s3"), random.Random(1).randbytes(100_000_000), io.BytesIO()
s3.upload_fileobj(io.BytesIO(data), "mine", "big")
assert s3.head_object(Bucket="mine", Key="big")["ETag"].endswith('-12"')
s3.download_fileobj("mine", "big", back)
assert back.getbuffer() == data
odd = "a b+c/\\u00e9=(1)~.txt"
for signed in (True, False):
    config = Config(request_checksum_calculation="when_required", s3={"payload_signing_enabled": signed})
    other = boto3.client("s3", config=config)
    other.put_object(Bucket="mine", Key=odd, Body=b"small", Metadata={"a": "b  c"})
s3.copy_object(Bucket="mine", Key="copy", CopySource={"Bucket": "mine", "Key": odd})
assert [each["Key"] for each in s3.list_objects_v2(Bucket="mine", Prefix="a b+")["Contents"]] == [odd]
link = s3.generate_presigned_url("get_object", {"Bucket": "mine", "Key": "copy"})
assert urllib.request.urlopen(link).read() == b"small"
print(status(s3.list_objects_v2, Bucket="theirs"), status(s3.get_object, Bucket="theirs", Key="private"))
print(status(s3.copy_object, Bucket="mine", Key="stolen", CopySource="theirs/private"))
print(status(s3.head_object, Bucket="mine", Key="stolen"))
"""
PREPARE = """
import boto3
s3 = boto3.client("s3")
for bucket in ("mine", "theirs"):
    s3.create_bucket(Bucket=bucket)
s3.put_object(Bucket="theirs", Key="private", Body=b"private")
s3.copy_object(Bucket="mine", Key="unenforced", CopySource="theirs/private")
"""
# This stands for `aws configure export-credentials --format process`, and prints what that does.
CREDENTIAL_PROCESS = """#!{python}
import boto3, json, os
os.environ.update({environment})
role = boto3.client("sts").assume_role(RoleArn="arn:aws:iam::1:role/agents", RoleSessionName="agents")
session = json.dumps({{"Version": 1, **role["Credentials"]}}, default=lambda time: time.isoformat())
open("{copy}", "w").write(session)
print(session)
"""


@pytest.fixture(scope="module")
def minio(site):
    """Give the environment of a client that holds the real keys."""
    issued = site.ca.issue(HOST)
    site.write("minio/certs/public.crt", issued.certificate.read_bytes())
    site.write("minio/certs/private.key", issued.key.read_bytes())
    settings = {"MINIO_ROOT_USER": KEYS["AccessKeyId"], "MINIO_ROOT_PASSWORD": KEYS["SecretAccessKey"]}
    site.world.place(HOST)
    server = site.world.popen(
        *(REPOSITORY / ".cache/minio/bin/minio", "server", site.dir / "minio/data", "--quiet"),
        *("--address", ":9000", "--certs-dir", site.dir / "minio/certs"),
        env=settings | {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(site.dir / "minio")},
        stdout=(log := site.write("minio/log", "")).open("w"),
        stderr=subprocess.STDOUT,
    )
    health = ("curl", "-fs", f"{URL}/minio/health/cluster")
    wait_for(lambda: server.poll() is not None or site.run(*health).returncode == 0, "MinIO", 90)
    assert server.returncode is None, log.read_text()
    real = dict(zip(VARIABLES, (KEYS["AccessKeyId"], KEYS["SecretAccessKey"]), strict=False))
    real |= ENVIRONMENT | {"AWS_CA_BUNDLE": str(site.ca.path)}
    site.run(sys.executable, "-c", PREPARE, env=real, check=True, timeout=120)
    site.write("credentials/aws", json.dumps(KEYS, indent=2), 0o600)
    yield real
    server.kill()


def rule(name="aws", destination=f"{URL}/mine", service="s3"):
    credential = {"name": name, "sigv4": {"service": service, "region": "us-east-1"}, "env": VARIABLES}
    return {"destination": destination, "credential": credential, **WRITES}


def test_boto3_works_in_its_own_bucket_with_a_session_from_credential_process(site, vault, minio):
    session = site.dir / "session.json"
    site.write(
        "credential-process",
        CREDENTIAL_PROCESS.format(python=sys.executable, environment=minio, copy=session),
        0o700,
    )
    done = vault.run([rule("aws-session")], sys.executable, "-c", WORK, env=ENVIRONMENT, timeout=170)
    assert done.stdout.split() == ["403", "403", "403", "404"], done.stderr
    vault.secrets += [json.loads(session.read_text())[key] for key in ("SecretAccessKey", "SessionToken")]
    denials = site.events(run_id=vault.runs[-1], decision="deny")
    assert [event["reason"] for event in denials] == [*["path-not-allowed"] * 2, "resource-not-allowed"]


@pytest.mark.parametrize("trailer", [False, True])
def test_signed_chunks_are_signed_again(vault, agent_for, minio, trailer):
    vault.secrets.append(KEYS["SecretAccessKey"])
    chunks, wrong = [b"a" * 65536, b"b" * 65536, b"c", b""], b"0" * 64
    data = b"".join(chunks)
    body = b"".join(b"%x;chunk-signature=%b\r\n%b\r\n" % (len(chunk), wrong, chunk) for chunk in chunks)
    headers = {
        "Content-Encoding": "aws-chunked",
        "X-Amz-Content-Sha256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" + "-TRAILER" * trailer,
        "X-Amz-Decoded-Content-Length": str(len(data)),
    }
    if trailer:
        headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
        body = body[:-2] + b"x-amz-checksum-crc32:%b\r\nx-amz-trailer-signature:%b\r\n\r\n" % (
            checksum,
            wrong,
        )
    agent, url = agent_for(rule()), f"{URL}/mine/chunks-{trailer}"
    answer = agent.ask("PUT", url, body, headers)
    assert answer.status == 200, answer.body
    assert agent.ask("GET", url).body == data
    assert agent.denial(agent.ask("PUT", url, b"no chunks" * 20, headers)) == "malformed-request"


def test_the_origin_holds_a_client_to_the_hash_that_it_stated(agent_for, minio):
    agent, stated = agent_for(rule()), {"X-Amz-Content-Sha256": hashlib.sha256(b"one").hexdigest()}
    assert [agent.ask("PUT", f"{URL}/mine/h", body, stated).status for body in (b"one", b"two")] == [200, 400]


def test_another_service_gets_the_hash_of_the_body_and_cannot_echo_the_signature(
    site, vault, agent_for, host
):
    keys = ("ASIAEXAMPLE0123456", vault.secret(), vault.secret())
    site.write(
        "credentials/other",
        json.dumps(dict(zip(("AccessKeyId", "SecretAccessKey", "SessionToken"), keys, strict=True))),
    )
    origin = site.world.https(host, app=lambda request: Reply(str(request.headers).encode()))
    agent, url = agent_for(rule("other", host, "bedrock")), f"https://{host}/model/a%3A1/invoke?b=2&a=%2F"
    answer = agent.ask("POST", url, b"{}" * 100_000, {"Content-Type": "application/json"})
    (request,) = origin.requests
    authorization = request.headers["Authorization"]
    signed = authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    expected = AWSRequest("POST", url, {name: request.headers[name] for name in signed}, request.body)
    expected.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials(*keys), "bedrock", "us-east-1")
    signature = signer.signature(
        signer.string_to_sign(expected, signer.canonical_request(expected)), expected
    )
    assert request.headers["X-Amz-Content-Sha256"] == hashlib.sha256(b"{}" * 100_000).hexdigest()
    assert authorization.endswith(signature) and signature.encode() not in answer.body
