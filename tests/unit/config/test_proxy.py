import pytest

from ebpf_egress.config import settings
from ebpf_egress.config.sources import PolicyError


def load(tmp_path, text):
    file = tmp_path / "node.yaml"
    file.write_bytes(text.encode())
    return settings.load(str(file)).proxy


@pytest.mark.parametrize(
    ("url", "shown", "userinfo"),
    [
        ("http://proxy.corp.test:3128", "http://proxy.corp.test:3128", None),
        ("HTTPS://Proxy.Corp.Test./", "https://proxy.corp.test:443", None),
        ("http://[2001:DB8::1]:8080", "http://[2001:db8::1]:8080", None),
        ("http://me:p%40ss@192.0.2.1", "http://192.0.2.1:80", "me:p@ss"),
        ("http://CORP\\me:a@b/c#d?e:f@proxy:1", "http://proxy:1", "CORP\\me:a@b/c#d?e:f"),
        ("http://token@proxy:1", "http://proxy:1", "token:"),
    ],
)
def test_a_url_as_people_write_it(tmp_path, url, shown, userinfo):
    proxy = load(tmp_path, f"\ufeffupstream_proxy:  {url} \r\n")
    assert (str(proxy), proxy.userinfo) == (shown, userinfo)
    assert "userinfo" not in repr(proxy)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("me:s3cret@proxy:3128", "write http://HOST:PORT"),
        ("socks5://me:s3cret@proxy:1080", "only an http:// or https:// proxy"),
        ("http://me:s3cret@proxy:99999", "the port must be"),
        ("http://me:s3cret@wpad/proxy.pac", "write http://HOST:PORT"),
        ("http://me:s3cret@pro xy:1", "the host is not a name"),
        ("http://me:x #s3cret@proxy:1", "write http://HOST:PORT"),
        ("[http://me:s3cret@proxy:1]", "write http://HOST:PORT"),
        ("http://me:s3cret@proxy:1\nupstream_proxy_auth_file: login", "here or in upstream_proxy_auth_file"),
    ],
)
def test_a_bad_url_is_refused_by_its_line_and_never_quoted(tmp_path, value, cause):
    with pytest.raises(PolicyError) as refusal:
        load(tmp_path, f"version: 1\nupstream_proxy: {value}\n")
    message = str(refusal.value)
    assert "node.yaml:2: upstream_proxy: " in message and cause in message and "s3cret" not in message


@pytest.mark.parametrize(
    "no_proxy",
    [
        "[.corp.test, 10.0.0.0/8, 'fd00::1']",
        "'*.Corp.Test, 10.1.2.3/8,[fd00::1]'",
        "\n  - corp.test.\n  - 10.0.0.0/8 fd00::1",
    ],
)
def test_no_proxy_covers_domains_and_networks(tmp_path, no_proxy):
    proxy = load(tmp_path, f"upstream_proxy: http://proxy:1\nno_proxy: {no_proxy}\n")
    direct = {"corp.test": [], "a.b.corp.test": [], "localhost": [], "db": ["10.9.9.9"], "six": ["fd00::1"]}
    carried = {"notcorp.test": [], "corp.test.example": [], "db": ["11.0.0.1"]}
    assert not any(proxy.carries(*case) for case in direct.items())
    assert all(proxy.carries(*case) for case in carried.items())


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("'*'", "remove upstream_proxy"),
        ("git.corp.test:443", "without its scheme and port"),
        ("https://git.corp.test", "without its scheme and port"),
        ("10.*", "not an address or a CIDR"),
        ("<local>", "not a name"),
    ],
)
def test_an_entry_that_could_not_match_as_meant_is_refused(tmp_path, entry, cause):
    with pytest.raises(PolicyError, match=f"node.yaml:2: no_proxy: .*{cause}"):
        load(tmp_path, f"upstream_proxy: http://proxy:1\nno_proxy: {entry}\n")
