import base64
import json

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from ebpf_egress.audit import bundle
from ebpf_egress.audit.analysis.reconcile import reconcile
from ebpf_egress.audit.log import keys
from ebpf_egress.audit.log.copies import LogCopy
from tests.support.events import ended, policy, started
from tests.support.logs import files


@pytest.fixture
def key(tmp_path):
    return keys.NodeKey(str(tmp_path))


@pytest.fixture
def make(folder, open_log, key):
    open_log().extend([started(policy("{version: 1, agent: intake, rules: []}")), ended()])

    def make():
        log = LogCopy(str(folder))
        lines = list(log.read({"run": "r-1"}, lambda line, _: line))
        evidence = bundle.gather(lines, reconcile(log.events(run="r-1")), log.chain(), "2:ab", "now", None)
        return bundle.signed(evidence, key.current())

    return make


def test_changing_any_byte_fails(make, key):
    data, trusted = make(), frozenset({key.current().public})
    assert len(bundle.verified(data, trusted).records) == 2
    for at in range(len(data)):
        with pytest.raises(bundle.BundleRefused):
            bundle.verified(data[:at] + bytes([data[at] ^ 1 << at % 7]) + data[at + 1 :], trusted)


def test_securesystemslib_verifies_the_envelope_of_an_in_toto_statement(make, key):
    public = SSlibKey.from_crypto(load_pem_public_key(keys.as_pem(key.current().public).encode()))
    envelope = Envelope.from_dict(json.loads(make()))
    assert list(envelope.verify([public], 1)) == [public.keyid]
    statement = json.loads(envelope.payload)
    assert (envelope.payload_type, statement["_type"]) == (bundle.PAYLOAD_TYPE, bundle.STATEMENT_TYPE)
    assert statement["subject"][0]["name"] == "node-1/r-1"
    assert statement["predicate"]["policies"][0]["policy"]["agent"] == "intake"


def test_an_earlier_key_verifies_it_however_it_is_laid_out_and_another_does_not(make, key):
    earlier = frozenset({key.current().public})
    key.rotate()
    saved = json.dumps(json.loads(make()), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert bundle.verified(saved, earlier).run_id == "r-1"
    with pytest.raises(bundle.BundleRefused, match="not signed by that key"):
        bundle.verified(saved, frozenset({base64.b64encode(bytes(32)).decode()}))


def test_a_bundle_of_a_broken_log_does_not_verify(folder, make, key):
    [path] = files(folder)
    path.write_bytes(path.read_bytes().replace(b"alice", b"bobby", 1))
    with pytest.raises(bundle.BundleRefused, match="record 1 was edited"):
        bundle.verified(make(), frozenset({key.current().public}))
