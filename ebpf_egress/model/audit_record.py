"""`log --json` and `ebpf_egress.client.events` give each record of the audit log as it is stored."""

from typing import Required, TypedDict

from ebpf_egress.model.status import Endpoint, Labels


class AuditRecord(TypedDict, total=False):
    """At run time this is a plain dictionary that holds the whole record.

    Only the most common fields are listed here. `docs/audit.md` has those of each kind of event,
    and a later release may add both kinds and fields.
    """

    v: Required[int]
    seq: Required[int]
    ts: Required[str]
    node: Required[str]
    event: Required[str]
    prev: Required[str]
    hash: Required[str]
    # An event about a run has these.
    run_id: str
    agent: str
    identity: str | None
    sandbox: Labels
    # A decision has these.
    decision: str
    reason: str | None
    rule: str | None
    nearest_rule: str | None
    destination: Endpoint
