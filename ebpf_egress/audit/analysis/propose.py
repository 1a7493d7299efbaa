"""Proposes a contract for review, made of what an agent's past runs used. Nothing here applies it."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec
import yaml

from ebpf_egress.audit import guard_advice
from ebpf_egress.audit.analysis.preset_matching import MAX_REQUESTS, RuleRequests, SeenRequest, cover
from ebpf_egress.audit.analysis.reconcile import capabilities_of
from ebpf_egress.errors import EgressError
from ebpf_egress.model.dimensions import DIMENSIONS, NAMES, WINDOW, Dimension, Unit
from ebpf_egress.model.events import DecisionEvent, Event, RunEnded, RunStarted, TotalsEvent, Widened
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.stored_policy import StoredBudget
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import READ_METHODS, WRITING
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import DEFAULT_PORTS, Destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.operations import with_paths_of
from ebpf_egress.policy.load.rule import METHODS
from ebpf_egress.policy.matchers import git, operations
from ebpf_egress.policy.rules import PRESET_SOURCE, Rule
from ebpf_egress.policy.stored import encode_inbound, encode_rule
from ebpf_egress.policy.stored_credential import written_path_fields
from ebpf_egress.text import duration, printable

HEADROOM = 2
MAX_HOSTS_FOR_A_WILDCARD = 20
MAX_NEW_RULES = 200
MAX_OPERATIONS = 1000
REVIEW = "REVIEW"
# These are the dimensions in the order in which a contract lists them.
_BUDGETED = [DIMENSIONS[name] for name in StoredBudget.__struct_fields__ if name in DIMENSIONS]
# A proposed limit is at least the first figure for its unit, and a multiple of the second.
_LEAST_AND_STEP = {Unit.BYTES: (64 << 10, 64 << 10), Unit.COUNT: (4, 1), Unit.SECONDS: (300, 60)}
_LEAST_NAMES = 16

_OriginKey = tuple[str, str, int]


class _ContractDumper(yaml.SafeDumper):
    """Writes a contract as a person does, with each list of words on one line and no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_words(self, items: list[object]) -> yaml.Node:
        flat = all(isinstance(item, str) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_ContractDumper.add_representer(list, _ContractDumper.represent_words)


@dataclass
class Proposal:
    contract: dict[str, object]
    runs: int
    notes: list[str]

    def as_json(self) -> str:
        return json.dumps(self.contract) + "\n"

    def as_yaml(self) -> str:
        lines = [f"Proposed from {self.runs} run(s), for review. Nothing has been applied.", *self.notes]
        body = yaml.dump(self.contract, Dumper=_ContractDumper, sort_keys=False, width=110)
        return "".join(f"# {printable(line)}\n" for line in lines) + body


@dataclass
class _RuleTraffic:
    """Gathers what went through one rule, or would have been denied at one origin."""

    rule: Rule
    # For each declared destination and each origin, this has the folder that holds all the requests.
    places: dict[Destination, dict[_OriginKey, paths.Segments]] = field(default_factory=dict)
    methods: set[str] = field(default_factory=set)
    capabilities: set[str] = field(default_factory=set)
    operations: set[str] = field(default_factory=set)
    requests: set[SeenRequest] | None = field(default_factory=set)  # None stands for opaque or too many.

    def note(self, declared: Destination, seen: Destination, event: DecisionEvent) -> None:
        origins, origin = self.places.setdefault(declared, {}), (seen.scheme, seen.host, declared.port)
        folder = _folder(seen.path or ())
        if origin in origins or len(origins) <= MAX_HOSTS_FOR_A_WILDCARD:
            origins[origin] = _shared(origins.get(origin, folder), folder)
        if self.requests is None or not (event.method and event.path) or len(self.requests) >= MAX_REQUESTS:
            self.requests = None
        else:
            self.requests.add(SeenRequest(event.method, f"{replace(seen, path=None)}{event.path}"))
        self.methods.add(event.method or "")
        self.capabilities |= capabilities_of(event)
        if len(self.operations) < MAX_OPERATIONS:
            self.operations.update(event.operation or ())

    def narrowed(self) -> Rule:
        destinations = tuple(dict.fromkeys(to for declared in self.places for to in self._within(declared)))
        if self.rule.opaque:
            return replace(self.rule, destinations=destinations)
        if declared := self.rule.operations:
            matcher = declared.fitted_to(self.operations) or declared
            destinations = with_paths_of(
                matcher, tuple(replace(to, path=to.written.path, part_of=None) for to in self.places)
            )
            return replace(
                self.rule,
                destinations=destinations,
                operations=matcher,
                methods=matcher.methods,
                capabilities=matcher.capabilities,
            )
        methods = frozenset(self.methods) if self.methods <= set(METHODS) else None
        excepted = tuple(
            prefix
            for prefix in destinations[0].excepted
            if any(paths.may_share(to.path or (), prefix, exact=to.exact) for to in destinations)
        )
        destinations = tuple(replace(to, excepted=excepted) for to in destinations)
        return replace(
            self.rule, destinations=destinations, methods=methods, capabilities=frozenset(self.capabilities)
        )

    def _within(self, declared: Destination) -> list[Destination]:
        origins = self.places[declared]
        if len(origins) > MAX_HOSTS_FOR_A_WILDCARD:
            return [replace(declared, part_of=None)]
        found = []
        for (_, host, port), folder in sorted(origins.items()):
            longer = not self.rule.opaque and len(folder) > len(declared.path or ())
            path = folder if longer else declared.path
            found.append(replace(declared, host=host, port=port, path=path, part_of=None))
        return found


def propose(agent: str, events: Iterable[Event]) -> Proposal:
    survey = _RunSurvey()
    for event in events:
        survey.add(event)
    if survey.latest is None:
        raise EgressError(f'the audit log has no run of the agent "{agent}" to propose from')
    return survey.proposal(survey.latest)


class _RunSurvey:
    def __init__(self) -> None:
        self.latest: Policy | None = None
        self._runs = 0
        self._policies: dict[str, Policy] = {}
        self._declared: dict[object, _RuleTraffic] = {}
        self._observed: dict[object, _RuleTraffic] = {}
        self._inbound: set[int] = set()
        self._peak = dict.fromkeys(_BUDGETED, 0.0)
        self._ceiling = dict.fromkeys(_BUDGETED, 0.0)
        self._spent: dict[object, Counter[str]] = {}  # This is by identity and task.
        self._tasks: dict[str, Counter[str]] = {}  # These are the same, by the ids of active runs.
        self._left_out = 0
        self._guarded: dict[str, str] = {}

    def add(self, event: Event) -> None:
        policy = self._policies.get(event.run_id)
        if isinstance(event, RunStarted):
            self._started(event)
        elif policy is None:
            return
        elif isinstance(event, DecisionEvent) and event.decision == "allow":
            self._allowed(event, policy)
        elif isinstance(event, DecisionEvent) and event.reason == Reason.ADDRESS_GUARD.slug:
            self._note_guarded(event)
        elif isinstance(event, Widened):
            added = Policy.from_stored(event.policy).rules
            self._policies[event.run_id] = policy.widened(r for r in added if not policy.rule(r.id))
        elif isinstance(event, TotalsEvent):
            for dimension in _BUDGETED:
                if figure := event.budget.get(dimension.name):
                    self._peak[dimension] = max(self._peak[dimension], figure["used"])
            if isinstance(event, RunEnded):
                del self._policies[event.run_id]
                self._add_to_task(event)

    def _add_to_task(self, event: RunEnded) -> None:
        """A budget per task must hold all its runs. Their pauses count too, so its window stays as it is."""
        if (spent := self._tasks.pop(event.run_id, None)) is not None:
            for dimension in _BUDGETED:
                figure = event.budget[dimension.name]
                spent[dimension.name] += int(figure["used"])
                needed = (figure["limit"] or 0) if dimension is WINDOW else spent[dimension.name]
                self._peak[dimension] = max(self._peak[dimension], needed)

    def _started(self, event: RunStarted) -> None:
        self._runs += 1
        self._policies[event.run_id] = policy = Policy.from_stored(event.policy)
        if policy.budget.per == "task" and not event.within:
            self._tasks[event.run_id] = self._spent.setdefault((policy.identity, event.task), Counter())
        # Neither a reauthorized run nor a child shows what is usual.
        if not (event.parent or event.within) or self.latest is None:
            self.latest = policy
            for dimension in _BUDGETED:
                limit = policy.budget.limit(dimension)
                self._ceiling[dimension] = max(self._ceiling[dimension], math.inf if limit is None else limit)

    def _allowed(self, event: DecisionEvent, policy: Policy) -> None:
        port = event.destination.port
        if not port:
            return
        if event.inbound:
            self._inbound.add(port)
        elif event.would_deny:
            self._note_observed(event)
        elif rule := policy.rule(event.rule or ""):
            self._note_declared(event, rule)

    def _note_declared(self, event: DecisionEvent, rule: Rule) -> None:
        for seen in _destinations_of(event):
            # The kernel's events do not say which of a rule's TCP schemes was spoken.
            fitting = (to for to in rule.destinations if to.protocol == seen.protocol)
            for declared in fitting:
                scheme = seen.scheme if event.scheme else declared.scheme
                if declared.covers(replace(seen, scheme=scheme, exact=True)):
                    key = rule.id, rule.opaque, rule.credential, rule.payload_class, rule.networks
                    use = self._declared.setdefault(key, _RuleTraffic(rule))
                    use.rule = rule
                    use.note(declared, seen, event)
                    return

    def _note_guarded(self, event: DecisionEvent) -> None:
        host, address = event.destination.host, event.destination.ip
        if host and address and event.layer in ("dns", "connect") and len(self._guarded) < MAX_NEW_RULES:
            self._guarded[host] = f"Denied, as {guard_advice.sentence(host, address)}"

    def _note_observed(self, event: DecisionEvent) -> None:
        seen = next(iter(_destinations_of(event)), None)
        own = event.credential == "own"
        matcher = operations.proposed(event.operation or ())
        endpoint = _endpoint(event) if matcher else None
        key = seen and (replace(seen, path=endpoint), bool(event.method), own, endpoint and type(matcher))
        if not seen or not key or (key not in self._observed and len(self._observed) >= MAX_NEW_RULES):
            self._left_out += 1
            return
        if key not in self._observed:
            purpose = f"{event.run_id} was observed; it would be denied as {event.reason}"
            rule = Rule("observed", (), event.class_ or "unknown", purpose=purpose)
            if event.method:
                rule = replace(rule, capabilities=frozenset(), credential=Credential() if own else None)
            if endpoint is not None:
                rule = replace(rule, operations=matcher)
            self._observed[key] = _RuleTraffic(rule)
        self._observed[key].note(key[0], seen, event)

    def proposal(self, latest: Policy) -> Proposal:
        rules: dict[str, Rule] = {}
        traffic = [*self._declared.values(), *self._observed.values()]
        includes, replaced = _presets(traffic, latest)
        for use in (use for position, use in enumerate(traffic) if position not in replaced):
            name, number = use.rule.id, 1
            while name in rules:
                name, number = f"{use.rule.id}-{number + 1}", number + 1
            rules[name] = replace(use.narrowed(), id=name)
        added = [name for name, rule in rules.items() if not _is_within(rule, latest)]
        for name in added:
            why = rules[name].purpose or "a widening or an older contract allowed it"
            rules[name] = replace(rules[name], purpose=f"{REVIEW}: {why}")
        proposed = Policy(latest.agent, rules=tuple(rules.values()))
        rules = {
            name: replace(r, then_drop=tuple(proposed.known_drops(r.then_drop))) for name, r in rules.items()
        }
        stored = replace(latest, rules=tuple(rules.values())).to_stored()
        sections: dict[str, object] = {
            "deny": [
                written
                for entry in stored.deny
                for written in ([_stated(_plain(entry))] if entry.id or entry.class_ else entry.hosts)
            ],
            "inbound": [
                _plain(encode_inbound(entry))
                for entry in latest.inbound
                if any(port in entry.ports for port in self._inbound)
            ],
            "payload_classes": {
                rule.payload_class: _stated(_plain(rule.payload)) for rule in stored.rules if rule.payload
            },
        }
        contract = {
            "version": 1,
            "agent": latest.agent,
            "budget": {dimension.name: self._limit(dimension) for dimension in _BUDGETED}
            | _sharing(latest, rules.values()),
            **_stated({"include": includes}),
            "rules": [_written(rule) for rule in rules.values()],
            **_stated(sections),
        }
        notes = list(self._guarded.values())
        kept = {*rules, *(traffic[position].rule.id for position in replaced)}
        if includes:
            notes.append("A preset may allow more than was used; `ebpf-egress diff` shows what.")
        if unused := [rule.id for rule in latest.rules if rule.id not in kept]:
            notes.append(f"Left out, as never used: {', '.join(unused)}")
        if added:
            notes.append(
                f"Marked {REVIEW}, as the agent's latest contract does not allow them: {', '.join(added)}"
            )
        if self._left_out:
            notes.append(f"{self._left_out} would-be denial(s) were too many, or could not be made a rule.")
        return Proposal(contract, self._runs, notes)

    def _limit(self, dimension: Dimension) -> int | str:
        """Give twice the most that any run used, but no more than any was given, as a contract spells it."""
        least, step = _LEAST_AND_STEP[dimension.unit]
        wanted = max(_LEAST_NAMES if dimension is NAMES else least, HEADROOM * self._peak[dimension])
        limit = min(math.ceil(wanted / step) * step, self._ceiling[dimension])
        if dimension.unit is Unit.SECONDS:
            return duration(limit)
        count = int(limit)
        if dimension.unit is Unit.COUNT:
            return count
        units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("", 1))
        return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)


def _presets(traffic: list[_RuleTraffic], latest: Policy) -> tuple[list[dict[str, object]], set[int]]:
    """Give the entries of `include`, and the positions of the traffic that they allow."""
    used = {name.removeprefix(PRESET_SOURCE) for name, _ in latest.sources if name.startswith(PRESET_SOURCE)}
    includes, replaced = [], set()
    for use, positions in cover([RuleRequests(each.rule, each.requests or ()) for each in traffic], used):
        rules = [traffic[position].rule for position in positions]
        ticket = next((rule.justification for rule in rules if rule.justification), None)
        if str(use.preset) not in used or not all(latest.rule(rule.id) for rule in rules):
            ticket = f"{REVIEW}: it stands for {', '.join(dict.fromkeys(rule.id for rule in rules))}"
        includes.append(_stated({"preset": str(use.preset), "with": use.written, "justification": ticket}))
        replaced.update(positions)
    return includes, replaced


def _is_within(rule: Rule, policy: Policy) -> bool:
    own = policy.rule(rule.id)
    return bool(
        own
        and rule.capabilities <= own.capabilities
        and (own.operations is None or own.operations.covers(rule.operations))
        and (own.methods is None or (rule.methods is not None and rule.methods <= own.methods))
        and all(any(declared.covers(to) for declared in own.destinations) for to in rule.destinations)
    )


def _destinations_of(event: DecisionEvent) -> list[Destination]:
    """Give what a decision reached, by name and by address. An agent's text never becomes a pattern."""
    to, found = event.destination, []
    scheme = event.scheme or ("https" if event.layer == "tls" else event.protocol)
    path = paths.resolve(paths.split(event.path)) if event.path else None
    if path is not None and event.path and event.path.endswith("/"):
        path += ("",)
    for host in filter(None, (to.host, to.ip)):
        try:
            if scheme and to.port and scheme in (*DEFAULT_PORTS, "tcp", "udp"):
                found.append(Destination(scheme, names.normal_host(host), to.port, path))
        except ValueError:
            break
    return found


def _endpoint(event: DecisionEvent) -> paths.Segments | None:
    """Give the repository or the API's path that a request with operations went to, if it is plain."""
    path = event.path or "/"
    segments = paths.resolve(paths.split((git.repository_of(path) or path).removesuffix(".git")))
    return segments if _folder((*segments, "")) == segments else None


def _folder(path: paths.Segments) -> paths.Segments:
    """Cut a path before its last segment, which is most often an id, or before one that is not plain."""
    for depth, segment in enumerate(path[:-1]):
        if not segment.replace("-", "").replace("_", "").replace(".", "").isalnum():
            return path[:depth]
    return path[:-1]


def _shared(one: paths.Segments, other: paths.Segments) -> paths.Segments:
    while other[: len(one)] != one:
        one = one[:-1]
    return one


def _written(rule: Rule) -> dict[str, object]:
    """Give the rule as a person would write it, with no defaults."""
    stored = encode_rule(rule)
    implied = {"class": "unknown", "payload_class": "any"}
    fields = {
        name: value
        for name, value in _plain(stored).items()
        if implied.get(name) != value and name != "payload"
    }
    if rule.opaque and not any(to.host == names.ANY_HOST for to in rule.destinations):
        del fields["capabilities"]
    elif rule.opaque:
        fields["capabilities"] = ["tunnel"]
    elif rule.capabilities & WRITING or (
        not rule.operations and (rule.methods or READ_METHODS) - READ_METHODS
    ):
        fields.setdefault("justification", f"{REVIEW}: say why this agent may write here")
    for implied_key in ("methods", "capabilities", "exact") if rule.operations else ():
        fields.pop(implied_key, None)
    if len(stored.destination) == 1:
        fields["destination"] = stored.destination[0]
    return fields | written_path_fields(rule)


def _plain(stored: msgspec.Struct) -> dict[str, object]:
    """Give a part of a stored policy in lists and dictionaries. `to_builtins` would keep its tuples."""
    return msgspec.json.decode(msgspec.json.encode(stored), type=dict[str, object])


def _stated(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _sharing(latest: Policy, rules: Iterable[Rule]) -> dict[str, object]:
    """Keep `per`, and the shares of the classes that still have a rule."""
    kept = {rule.class_ for rule in rules}
    classes = {
        share.name: {key: limit for key, limit in _plain(share).items() if key != "name"}
        for share in latest.budget.classes
        if share.name in kept
    }
    return _stated({"per": "task" if latest.budget.per == "task" else None, "classes": classes})
