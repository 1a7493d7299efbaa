"""`kubernetes patch` adds the gate and the CA, and changes nothing else."""

import pytest
import yaml

from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.kubernetes.manifests import patch
from ebpf_egress.integrations.kubernetes.pods import GATE

CRON_JOB = """\
kind: Namespace
---
kind: CronJob
spec:
  jobTemplate:
    spec:
      template:
        metadata:
          annotations: {ebpf-egress/contract: writer}
        spec: &spec
          initContainers:
          containers:
            - {name: agent, args: [22:22, y, "no", 0400, 2027-01-01T00:00:00Z, é]}
  other:
    metadata: {}
    spec: {<<: *spec}
"""


def patched(data=CRON_JOB, image="image:1"):
    return patch("job.yaml", data.encode() if isinstance(data, str) else data, image)


def test_only_a_template_with_a_contract_is_changed_and_values_keep_their_spelling():
    text, count = patched()
    namespace, job = yaml.safe_load_all(text)
    spec = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert count == 1 and namespace == {"kind": "Namespace"}
    assert [container["name"] for container in spec["initContainers"]] == [GATE]
    assert {"name": "SSL_CERT_FILE", "value": "/run/ebpf-egress/bundle.pem"} in spec["containers"][0]["env"]
    assert job["spec"]["other"] == list(yaml.safe_load_all(CRON_JOB))[1]["spec"]["other"]
    for value in ("22:22", "y", '"no"', "0400", "2027-01-01T00:00:00Z"):
        assert f"- {value}\n" in text


def test_patching_again_changes_only_the_image():
    once, _ = patched()
    assert patched(once, "image:2")[0] == once.replace("image:1", "image:2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(encoding):
    assert patched(CRON_JOB.replace("\n", "\r\n").encode(encoding)) == patched()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kind: Pod\nspec: [\n", "job.yaml:3: expected the node content"),
        ("kind: Pod\nimage: {{ .Values.image }}\n", "job.yaml:2: a key is not text"),
        (CRON_JOB.replace("{name: agent, ", "{env: 7, "), "job.yaml:8: this pod has a contract, but"),
        ("a: &a [*a]", "an anchor holds itself"),
        (b"kind: \xff", "job.yaml: .*invalid start byte"),
    ],
)
def test_a_bad_file_is_named(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        patched(text)
