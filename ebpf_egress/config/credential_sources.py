"""Reads the `credentials` setting, which names the credentials that the node fetches rather than stores."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields

DEFAULT_TIMEOUT_SECONDS = 20.0
MOST_TIMEOUT_SECONDS = 120

_OAUTH2_KEYS = ("token_url", "client_id", "client_secret_file", "scope", "audience", "client_auth")


@dataclass(frozen=True)
class OAuth2Client:
    """This is a client of the client-credentials grant (RFC 6749, section 4.4)."""

    token_url: str
    client_id: str
    client_secret_file: str
    scope: str | None = None
    audience: str | None = None
    client_auth: str = "basic"


@dataclass(frozen=True)
class CredentialSource:
    name: str
    fetch: tuple[str, ...] | OAuth2Client
    """This is a command's words, or a client."""
    ttl: float | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS

    @property
    def secret_file(self) -> str | None:
        return self.fetch.client_secret_file if isinstance(self.fetch, OAuth2Client) else None


def read_credential_sources(settings: Fields, path: Callable[[str], str]) -> tuple[CredentialSource, ...]:
    section = settings.section("credentials", None)
    sources = []
    for name, fields in section.sections(("exec", "oauth2", "ttl", "timeout")):
        try:
            scalars.slug(name)
        except ValueError as error:
            fields.complain(f"this cannot be a credential's name: {error}")
        if ("exec" in fields) == ("oauth2" in fields):
            fields.complain("give either exec: [COMMAND, ARGUMENT...] or oauth2: {token_url, ...}")
        fetch = (
            _client(fields.section("oauth2", _OAUTH2_KEYS), path) if "oauth2" in fields else _words(fields)
        )
        timeout = fields.get("timeout", _timeout) or DEFAULT_TIMEOUT_SECONDS
        sources.append(CredentialSource(name, fetch, fields.get("ttl", _ttl), timeout))
    return tuple(sources)


def _words(fields: Fields) -> tuple[str, ...]:
    words = [word.value for word in fields.items("exec")]
    is_text = words and all(isinstance(word, str) and "\0" not in word for word in words)
    if "exec" in fields and not (is_text and str(words[0]).startswith("/")):
        fields.complain("exec: write a list of words that starts with a whole path, such as [/usr/bin/token]")
    return tuple(map(str, words))


def _client(fields: Fields, path: Callable[[str], str]) -> OAuth2Client:
    fields.need("token_url", "client_id", "client_secret_file")
    return OAuth2Client(
        fields.get("token_url", _https_url) or "",
        fields.get("client_id", str) or "",
        fields.get("client_secret_file", path) or "",
        " ".join(fields.each("scope", str)) or None,
        fields.get("audience", str),
        fields.get("client_auth", scalars.one_of(("basic", "post"))) or "basic",
    )


def _https_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme != "https" or not url.hostname or url.port == 0 or "@" in url.netloc:
        raise ValueError("write a URL that starts with https:// and has no user name")
    return text


def _ttl(text: str) -> float:
    if (seconds := scalars.duration(text)) < 1:
        raise ValueError("write at least 1s")
    return seconds


def _timeout(text: str) -> float:
    if not 0 < (seconds := scalars.duration(text)) <= MOST_TIMEOUT_SECONDS:
        raise ValueError(f"write at most {MOST_TIMEOUT_SECONDS}s, and more than 0")
    return seconds
