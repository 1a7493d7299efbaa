import pytest

from ebpf_egress.integrations.kubernetes.contracts import ContractCache

BASE = "version: 1\nrules: [{id: docs, destination: docs.test}]\n"


def contract(path):
    return f"version: 1\nagent: a\ninclude: [{{file: {path}}}]\n"


@pytest.fixture
def offer(tmp_path):
    """Put files in the ConfigMap, and return those that are then in use."""
    offered, kept = tmp_path / "offered", tmp_path / "kept"
    offered.mkdir()
    cache = ContractCache(str(offered), str(kept))

    def update(**files):
        for name, text in files.items():
            (offered / f"{name}.yaml").write_text(text)
        cache.update()
        return {path.stem: path.read_text() for path in kept.iterdir()}

    return update


def test_a_contract_is_used_once_its_rule_set_arrives_and_keeps_the_last_good_one(offer):
    assert offer(app=contract("base.yaml")) == {}
    in_use = {"app": contract("base.yaml"), "base": BASE}
    assert offer(base=BASE) == in_use
    assert offer(base=BASE.replace("destination", "destinaton")) == in_use


def test_no_file_outside_the_configmap_can_be_included(offer, tmp_path, caplog):
    (tmp_path / "outside.yaml").write_text(BASE)
    nested = "version: 1\ninclude: [{file: ../outside.yaml}]"
    assert offer(a=contract(tmp_path / "outside.yaml"), b=contract("nested.yaml"), nested=nested) == {}
    assert caplog.text.count("only a file of the same ConfigMap") == 2
