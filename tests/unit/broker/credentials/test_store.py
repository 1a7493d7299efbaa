import inspect

import pytest

from ebpf_egress.broker.credentials.store import CredentialStore
from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.model.reasons import Reason
from tests.support.policies import policy

SENT = [(b"Accept", b"*/*"), (b"x_key", b"placeholder")]
KINDS = {
    "token": [*SENT, (b"Authorization", b"Bearer secret")],
    "{name: token, header: X-Key, prefix: ''}": [SENT[0], (b"X-Key", b"secret")],
    "{name: token, basic_user: me}": [*SENT, (b"Authorization", b"Basic bWU6c2VjcmV0")],
}


def inject(folder, stated, request):
    loaded = policy(f"destination: 'https://a.test/a', credential: {stated}")
    store = CredentialStore(str(folder), TokenCache((), None, None), None, None)
    store.adopt(loaded)
    request.host = "a.test"
    return store.present(request, loaded.rules[0].credential, []).head


@pytest.mark.parametrize("stated", KINDS)
def test_the_secret_goes_into_a_copy_that_differs_only_in_its_headers(tmp_path, stated):
    (tmp_path / "token").write_text("secret\n")
    request = RequestHead("https", 443, "GET", b"/a", SENT)
    outbound = inject(tmp_path, stated, request)
    assert (outbound.headers, request.headers) == (KINDS[stated], SENT)
    for name, value in inspect.getmembers(request, lambda value: not callable(value)):
        assert name == "headers" or getattr(outbound, name) == value


@pytest.mark.parametrize(
    ("scheme", "content", "reason"),
    [
        ("http", "secret", Reason.CREDENTIAL_NOT_ALLOWED),
        ("https", "two\nlines", Reason.CREDENTIAL_UNAVAILABLE),
    ],
)
def test_a_secret_is_not_sent_in_the_clear_or_if_it_is_unusable(tmp_path, scheme, content, reason):
    (tmp_path / "token").write_text(content)
    with pytest.raises(Refused) as caught:
        inject(tmp_path, "token", RequestHead(scheme, 443, "GET", b"/a", SENT))
    assert caught.value.reason is reason
