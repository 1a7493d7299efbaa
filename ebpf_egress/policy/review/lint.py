"""Warns of what is valid, but probably not what the author or a reviewer wants."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from ipaddress import ip_network
from itertools import islice

from ebpf_egress.config.sources import Problem
from ebpf_egress.model.ports import spell_ports
from ebpf_egress.policy import names
from ebpf_egress.policy.capabilities import DOWNLOAD, READ, READ_METHODS, UPLOAD, WRITE, WRITING
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry, RuleIndex
from ebpf_egress.policy.load.merge import about
from ebpf_egress.policy.load.rule import DEFAULT_METHODS
from ebpf_egress.policy.matchers.git import GitAccess
from ebpf_egress.policy.matchers.secrets import redacted
from ebpf_egress.policy.review.compare import gaps, in_force
from ebpf_egress.policy.review.traps import traps
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.stored import timestamp

SOON = 14 * 86400
# A rule is compared with this many of those that cover it, the widest path first.
MOST_COMPARED = 32

# Anyone can get a name under these, so a wildcard over one reaches a stranger's server.
_OPEN_TO_ALL = (
    *("amazonaws.com", "s3.amazonaws.com", "cloudfront.net", "googleapis.com", "storage.googleapis.com"),
    *("appspot.com", "run.app", "web.app", "windows.net", "core.windows.net", "blob.core.windows.net"),
    *("azurewebsites.net", "github.io", "gitlab.io", "herokuapp.com", "netlify.app", "vercel.app"),
    *("pages.dev", "workers.dev", "r2.dev", "r2.cloudflarestorage.com", "trycloudflare.com", "fly.dev"),
    *("ngrok.io", "ngrok.app", "ngrok-free.app"),
)
# A country's registry often sells names under one of these labels, as in co.uk.
_REGISTRY_LABELS = ("ac", "co", "com", "edu", "gov", "net", "org")


def warnings(policy: Policy, now: float, exceptions: Collection[str] = ()) -> list[Problem]:
    """List the warnings. `exceptions` are the ids of the rules that came from single-exception files."""
    found = list(unchecked_by_tunnels(policy, policy.rules, now))
    told = {problem.place for problem in found}
    for rule in policy.rules:
        causes = [*_of_rule(policy, rule, rule.id in exceptions, now), *traps(rule)]
        found += (about(rule, cause) for cause in causes)
    for entry in policy.index.entries:
        causes = [*_of_destination(policy, entry), *_matcher_bypassed(policy, entry, now)]
        if entry.rule.place not in told and in_force(policy, entry, now):
            causes += _shadowed(policy, entry, now)
        found += (about(entry.rule, cause) for cause in causes)
    for inbound in policy.inbound:
        if any(source.prefixlen == 0 for source in inbound.sources):
            found.append(
                Problem(
                    inbound.place,
                    f"inbound: very broad: anyone may connect to port {spell_ports(inbound.ports)}",
                )
            )
    return sorted(dict.fromkeys(found), key=lambda problem: problem.place)


def unchecked_by_tunnels(policy: Policy, rules: Iterable[Rule], now: float) -> Iterator[Problem]:
    """Warn where a tunnel permits what an inspected rule would refuse, if either is one of `rules`."""
    ids = {rule.id for rule in rules}
    live = [entry for entry in policy.index.entries if in_force(policy, entry, now)]
    tunnels = RuleIndex(rule for rule in policy.rules if rule.opaque)
    for _, rule, to in live if tunnels.entries else ():
        for other in () if rule.opaque else tunnels.overlapping(to):
            if in_force(policy, other, now) and ids & {rule.id, other.rule.id}:
                cause = f'shadowed: the tunnel "{other.rule.id}" ({other.destination}) also matches {to}'
                yield about(rule, f"{cause} and permits whatever this rule does not; remove or narrow it")
                break
        quic = replace(to, scheme="udp", path=None)
        for other in tunnels.overlapping(quic) if to.scheme == "https" and not rule.opaque else ():
            if in_force(policy, other, now) and ids & {rule.id, other.rule.id}:
                cause = (
                    f'shadowed: HTTP/3 can reach {to} uninspected by "{other.rule.id}" ({other.destination})'
                )
                yield about(rule, f"{cause}; remove that rule, and clients will use TCP")
                break


def _of_rule(policy: Policy, rule: Rule, is_exception: bool, now: float) -> Iterator[str]:
    if rule.expires_at is not None and not rule.live(now):
        yield f"expired at {timestamp(rule.expires_at)} and allows nothing; renew or remove it"
    elif rule.expires_at is not None and not rule.live(now + SOON):
        yield f"expires soon, at {timestamp(rule.expires_at)}"
    absent = [key for key in ("justification", "expires_at") if getattr(rule, key) is None]
    if absent and (rule.opaque or is_exception):
        kind = "an exception" if is_exception else "a tunnel"
        yield f"{kind} should have a ticket and an expiry; add {' and '.join(absent)}"
    if rule.credential and (name := rule.credential.unbudgeted(policy.budget.credentials)):
        yield f'"{name}" is not in budget.credentials, so this rule allows nothing'
    if rule.capabilities == {DOWNLOAD}:
        yield f"{DOWNLOAD} describes a response, so alone it allows nothing; add {READ}"
    elif rule.methods and not rule.operations and not rule.capabilities & WRITING:
        if writes := sorted(rule.methods - READ_METHODS - {"POST"}):
            yield f"its capabilities permit no {', '.join(writes)}; add one that writes, or remove the method"
    elif rule.methods and rule.methods <= READ_METHODS and READ not in rule.capabilities:
        yield f"its methods only read, but it lacks {READ}; add that, or a method that writes"
    if any(network.prefixlen == 0 for network in rule.networks):
        yield "very broad: its networks turn the address guard off"
    has_path = {to.path is not None for to in rule.destinations}
    if len(has_path) == 2 and rule.methods == DEFAULT_METHODS:
        yield "one destination has a path, so all are inspected; a tunnel needs a rule of its own"


def _of_destination(policy: Policy, entry: IndexEntry) -> Iterator[str]:
    _, rule, to = entry
    if policy.denial(to.host):
        yield f"shadowed: deny names {to.host}, so {to} is never reached"
    for other in policy.index.covering(to) if to.excepted and not rule.credential else ():
        if other.destination.host == names.ANY_HOST and not other.destination.excepted:
            yield f'shadowed: rule "{other.rule.id}" is for any host, so it still permits the paths in except'
    if breadth := _breadth(to):
        yield f"very broad: {to} is {breadth}"
    if to.path and redacted(path := "/".join(("", *to.path)).encode(), ()) != path:
        yield (
            f"the path on {to.host} seems to hold a secret, which the log would keep; "
            "write {credential} in its place, with `credential: {name: NAME, path: true}`"
        )
    if to.port == 53 and not to.more_ports:
        yield f"{to} is never reached: all traffic to port 53 goes to the run's resolver"
    if rule.credential and rule.credential.name and to.scheme == "http":
        yield f'"{rule.credential}" would cross the network in clear text to {to}; use https://'
    if rule.credential and rule.credential.name and "*" in to.host:
        yield f'"{rule.credential}" would be sent to every host that matches {to.host}'


def _matcher_bypassed(policy: Policy, entry: IndexEntry, now: float) -> Iterator[str]:
    """Warn where a rule with no matcher permits the very writes that this rule's matcher would refuse."""
    matcher = entry.rule.operations
    needed = UPLOAD if isinstance(matcher, GitAccess) else WRITE
    for other in islice(policy.index.covering(entry.destination), MOST_COMPARED) if matcher else ():
        rule = other.rule
        can_post = needed in rule.capabilities and "POST" in (rule.methods or {"POST"})
        if can_post and not rule.opaque and not rule.operations and in_force(policy, other, now):
            yield f'shadowed: rule "{rule.id}" permits any POST to {entry.destination}; give it an except'
            return


def _breadth(destination: Destination) -> str | None:
    host = destination.host
    if host == names.ANY_HOST:
        return "any public host"
    if "/" in host:
        network = ip_network(host)
        is_wide = network.prefixlen < (16 if network.version == 4 else 48)
        return f"a /{network.prefixlen} network" if is_wide else None
    if "*" not in host:
        return None
    domain = host.rpartition("*")[2].partition(".")[2]
    first, _, rest = domain.partition(".")
    if not rest or domain in _OPEN_TO_ALL or (first in _REGISTRY_LABELS and len(rest) == 2):
        return f"a wildcard under {domain}, where anyone can get a name"
    return None


def _shadowed(policy: Policy, entry: IndexEntry, now: float) -> Iterator[str]:
    for other in islice(policy.index.covering(entry.destination), MOST_COMPARED):
        if other.rule is entry.rule or not in_force(policy, other, now) or gaps(other, entry):
            continue
        is_twin = entry.destination.covers(other.destination) and not gaps(entry, other)
        if not is_twin or other.order < entry.order:
            yield f'shadowed: rule "{other.rule.id}" already permits all that it does on {entry.destination}'
            return
