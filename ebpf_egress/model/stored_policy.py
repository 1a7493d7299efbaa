"""A policy as the audit log and the run records hold it. It spells things as a contract does.

A field that this release does not know may be a limit, so every type here refuses unknown fields.
`policy_hash` is taken over this form: a field that is added must be left out while it has its default.
"""

from typing import Literal

from msgspec import Struct, field

# A policy that the first release can read is still stored as version 1.
VERSION = 2


class _Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of every stored type: immutable, and closed to unknown fields."""


class ClassShare(_Strict, frozen=True):
    """This limits what all the rules of one class may use together. None is unlimited."""

    name: str
    bytes_out: int | None = None
    destinations: int | None = None


class StoredBudget(_Strict, frozen=True):
    destinations: int | None
    bytes_out: int | None
    window: int | float | None
    names: int | None
    credentials: tuple[str, ...]
    per: Literal["run", "task"] = "run"
    classes: tuple[ClassShare, ...] = ()


class StoredPayloadClass(_Strict, frozen=True):
    max_bytes: int | None
    content_types: tuple[str, ...] | None
    json_schema: dict[str, object] | bool | None
    forbid: tuple[str, ...]
    redact: tuple[str, ...] = ()


class StoredGit(_Strict, frozen=True):
    push: tuple[str, ...]
    options: tuple[str, ...] = ()


class StoredMcp(_Strict, frozen=True):
    tools: tuple[str, ...]
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()


class StoredSigningScope(_Strict, frozen=True):
    service: str
    region: str


class StoredCredential(_Strict, frozen=True):
    name: str | None = None
    header: str | None = None
    prefix: str | None = None
    basic_user: str | None = None
    own_sha256: tuple[str, ...] | None = None
    query: str | None = None
    path: str | None = None  # It is like "/*/bot{credential}", and the destinations have "*" in that segment.
    sigv4: StoredSigningScope | None = None
    client_cert: bool = False
    env: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()


class StoredRuleBudget(_Strict, frozen=True):
    bytes_out: int | None = None
    requests: int | None = None
    separate: bool = False


class StoredRule(_Strict, frozen=True, kw_only=True):
    id: str
    destination: tuple[str, ...]
    part_of: tuple[str, ...] | None = None
    exact: bool = False
    except_: tuple[str, ...] = field(name="except", default=())
    ignore_case: bool = False
    class_: str = field(name="class")
    capabilities: tuple[str, ...]
    methods: tuple[str, ...] | None = None
    git: StoredGit | Literal["fetch"] | None = None
    graphql: tuple[str, ...] | None = None
    mcp: StoredMcp | None = None
    cookies: Literal["deny", "strip"] = "deny"
    payload_class: str
    payload: StoredPayloadClass | None = None
    credential: StoredCredential | tuple[StoredCredential, ...] | str | None = None
    networks: tuple[str, ...] = ()
    budget: StoredRuleBudget | None = None
    then_drop: tuple[str, ...] = ()
    expires_at: str | None = None
    purpose: str | None = None
    requested_by: str | None = None
    approved_by: str | None = None
    justification: str | None = None


class StoredDeny(_Strict, frozen=True):
    id: str | None
    class_: str | None = field(name="class")
    hosts: tuple[str, ...]


class StoredInbound(_Strict, frozen=True):
    port: int | str  # A range is text, such as "50000-50100" or "*".
    sources: tuple[str, ...] = field(name="from")


class StoredSource(_Strict, frozen=True):
    name: str
    sha256: str


class StoredPolicy(_Strict, frozen=True):
    version: int
    agent: str
    identity: str | None
    budget: StoredBudget
    rules: tuple[StoredRule, ...]
    deny: tuple[StoredDeny, ...]
    inbound: tuple[StoredInbound, ...]
    payload_classes: dict[str, StoredPayloadClass]
    sources: tuple[StoredSource, ...]
    dropped: tuple[StoredRule, ...]
    capped: tuple[str, ...]
