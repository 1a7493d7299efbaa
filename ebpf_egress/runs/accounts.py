"""Enters a run's or a task's limits and shares in the kernel, linked to its ancestors', and reads them.

A limit that is no lower than the parent's is the parent's, and is not entered twice. So passing it ends the
parent, whichever child happens to have sent the most.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.shares import UNUSED, ShareEntry, ShareUse, class_number
from ebpf_egress.model.dimensions import DIMENSIONS, Unit
from ebpf_egress.model.status import ShareUsage, Usage
from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.limits import or_infinity
from ebpf_egress.policy.rules import Rule
from ebpf_egress.runs.grants import Grants


class Account(Protocol):
    """This is whatever has a ledger: a run, or a task that has a budget."""

    rule_numbers: dict[str, int]
    rules_entered: set[int]
    names: Grants | None
    above: "Account | None"
    """This is its parent or its task, which each of its debits is charged to as well."""

    @property
    def number(self) -> int: ...

    @property
    def policy(self) -> Policy: ...

    def origin_of(self, rule_id: str) -> str | None:
        """Give the id that a rule has in the account above, unless it did not come from there."""


def ancestors(account: Account) -> Iterator[Account]:
    """Yield the accounts above this one, nearest first."""
    while account.above:
        account = account.above
        yield account


def own_limits(account: Account, started_boot: int) -> dict[str, int | None]:
    """Give the limits for an account's ledger. Its window is given as a deadline on the boot clock."""
    limits: dict[str, int | None] = {}
    for name, dimension in DIMENSIONS.items():
        limit = account.policy.budget.limit(dimension)
        if dimension.unit is Unit.SECONDS:
            limits[name] = None if limit is None else started_boot + int(limit * 1e9)
        else:
            limits[name] = _own(
                limit, account.above.policy.budget.limit(dimension) if account.above else None
            )
    return limits


def enter_classes(ledger: Ledger, account: Account, used: Mapping[str, ShareUse] | None = None) -> None:
    for place, share in enumerate(account.policy.budget.classes):
        above = account.above
        theirs = (above and above.policy.budget.class_share(share.name)) or ClassShare(share.name)
        entry = ShareEntry(
            bytes_out=_own(share.bytes_out, theirs.bytes_out),
            destinations=_own(share.destinations, theirs.destinations),
            parent=_class_number(above, share.name) if above else 0,
        )
        ledger.add_share(account.number, class_number(place), entry, (used or {}).get(share.name, UNUSED))


def enter_rule(
    ledger: Ledger, account: Account, rule: Rule, expires: int | None, used: ShareUse = UNUSED
) -> int:
    """Enter a rule and its share, unless that has been done, and give its number."""
    number = account.rule_numbers[rule.id]
    if number in account.rules_entered:
        return number
    bytes_out, requests, parent = rule.bytes_out, rule.requests, 0
    above, origin = account.above, account.origin_of(rule.id)
    # An account enters each rule that has a share before anything can be within it.
    if above and origin and (theirs := above.policy.rule(origin)) and theirs.has_share:
        parent = above.rule_numbers[origin]
        bytes_out, requests = _own(bytes_out, theirs.bytes_out), _own(requests, theirs.requests)
    share = ShareEntry(None, None, requests, _class_number(account, rule.class_), parent, rule.separate)
    if share != ShareEntry():
        ledger.add_share(account.number, number, share, used)
    ledger.add_rule(account.number, number, expires, bytes_out, used.bytes_out)
    account.rules_entered.add(number)
    return number


def share_uses(account: Account, ledger: Ledger) -> tuple[dict[str, ShareUse], dict[str, ShareUse]]:
    """Give the use of each class and then of each rule that has a share, by name."""
    classes = enumerate(account.policy.budget.classes)
    return (
        {share.name: ledger.share_use(account.number, class_number(place)) for place, share in classes},
        {
            rule.id: ledger.share_use(account.number, account.rule_numbers[rule.id])
            for rule in account.policy.rules_with_shares
            if rule.id in account.rule_numbers
        },
    )


def share_usage(
    policy: Policy, classes: Mapping[str, ShareUse], rules: Mapping[str, ShareUse]
) -> list[ShareUsage]:
    rows: list[ShareUsage] = []
    for share in policy.budget.classes:
        use = classes.get(share.name, UNUSED)
        sent, reached = _usage(use.bytes_out, share.bytes_out), _usage(use.destinations, share.destinations)
        rows.append(
            ShareUsage(kind="class", name=share.name, separate=False, bytes_out=sent, destinations=reached)
        )
    for rule in policy.rules_with_shares:
        use = rules.get(rule.id, UNUSED)
        sent = _usage(use.bytes_out, rule.bytes_out)
        rows.append(ShareUsage(kind="rule", name=rule.id, separate=rule.separate, bytes_out=sent))
        if rule.requests is not None:
            rows[-1]["requests"] = _usage(use.requests, rule.requests)
    return rows


def _usage(used: int, limit: int | None) -> Usage:
    return Usage(used=used, limit=limit)


def _own(limit: float | None, inherited: float | None) -> int | None:
    return int(limit) if limit is not None and limit < or_infinity(inherited) else None


def _class_number(account: Account, name: str) -> int:
    places = (place for place, share in enumerate(account.policy.budget.classes) if share.name == name)
    return next(map(class_number, places), 0)
