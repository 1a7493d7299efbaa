import pytest

from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.annotations import attach_flags, opts_in


@pytest.fixture
def folder(tmp_path):
    for name in ("intake.yaml", "short.yml", "twice.yaml", "twice.yml"):
        (tmp_path / name).touch()
    return str(tmp_path)


def ours(**values):
    return {f"ebpf-egress/{key.replace('_', '-')}": value for key, value in values.items()}


def test_annotations_become_flags(folder):
    given = ours(contract=" intake\n", reach="pypi, api:read-only-fetch", credentials="", max_bytes="1 MiB")
    assert attach_flags({**given, "io.podman.annotations.init": "FALSE"}, folder) == {
        "contracts": [f"{folder}/intake.yaml"],
        "reach": ["pypi", "api:read-only-fetch"],
        "credentials": [],
        "max_bytes": "1 MiB",
    }
    assert attach_flags(ours(contract="short"), folder) == {"contracts": [f"{folder}/short.yml"]}


def test_other_annotations_do_not_opt_in():
    assert not opts_in({"io.kubernetes.cri.container-type": "sandbox", "ebpf-egress": "x"})


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        (ours(contract="absent"), 'unknown contract "absent"'),
        (ours(contract="intake.yaml"), "leave out the suffix"),
        (ours(contract="twice"), "keep one"),
        (ours(contract="../intake"), "not the stem"),
        (ours(contract=""), "not the stem"),
        (ours(contrat="intake"), 'did you mean "ebpf-egress/contract"'),
        ({"eBPF_egress/Contract": "intake"}, 'did you mean "ebpf-egress/contract"'),
        (ours(max_bytes="1MiB"), "name one with"),
        (ours(contract="intake", allow="a.test"), "unknown annotation"),
        (ours(contract="intake", observe="true"), "unknown annotation"),
        (ours(contract="intake", reach=" , "), "is empty"),
        (ours(contract="intake", on_terminal="ignore"), "use kill, freeze or isolate"),
    ],
)
def test_a_mistake_is_refused_and_never_read_as_opting_out(folder, annotations, message):
    assert opts_in(annotations)
    with pytest.raises(InvalidInput, match=message):
        attach_flags(annotations, folder)
