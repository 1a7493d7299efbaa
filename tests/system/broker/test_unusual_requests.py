"""Requests with an unusual method or framing can be allowed, and are still judged."""

import sys

from ebpf_egress.lab import Reply
from tests.support.contracts import contract_flags
from tests.system.broker.helpers import WRITES

UPLOAD = """
import sys, boto3, botocore.exceptions
keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
s3 = boto3.client("s3", "us-east-1", endpoint_url=sys.argv[1], **keys)
for body in (b"hello", b"a" * 2000, b"-----BEGIN OPENSSH " + b"PRIVATE KEY-----\\n" + b"QUJD" * 20):
    try:
        print(s3.put_object(Bucket="bucket", Key="key", Body=body)["ResponseMetadata"]["HTTPStatusCode"])
    except botocore.exceptions.ClientError as error:
        print(error.response["ResponseMetadata"]["HTTPStatusCode"])
"""


def test_boto3_uploads_under_a_payload_class(site, host):
    origin = site.world.https(host, app=lambda request: Reply(b""))
    rule = {"destination": f"https://{host}", "payload_class": "small", "credential": "own", **WRITES}
    flags = contract_flags(site, rule, payload_classes={"small": {"max_bytes": 1000, "forbid": ["secrets"]}})
    command = (sys.executable, "-c", UPLOAD, f"https://{host}")
    done = site.egress("run", *flags, "--", *command, env={"AWS_EC2_METADATA_DISABLED": "true"}, check=True)
    assert done.stdout.split() == ["200", "403", "403"]
    [request] = origin.requests
    assert request.headers["Content-Encoding"] == "aws-chunked" and b"5\r\nhello\r\n" in request.body
    reasons = [event["reason"] for event in site.events(host=host, layer="http")]
    assert reasons == ["allowed", "payload-too-large", "secret-in-payload"]


def test_a_rule_can_name_m_search(site, start, host):
    origin = site.world.tcp(
        host,
        80,
        handler=lambda sock, seen: [seen.note(sock.recv(999)), sock.sendall(b"HTTP/1.1 204 \r\n\r\n")],
    )
    agent = start({"destination": f"http://{host}", "methods": ["M-SEARCH"], "justification": "test"})
    assert agent.ask("M-SEARCH", f"http://{host}/").status == 204
    assert agent.denial(agent.ask("NOTIFY", f"http://{host}/")) == "method-not-allowed"
    assert [bytes(seen.data[:10]) for seen in origin.connections] == [b"M-SEARCH /"]
