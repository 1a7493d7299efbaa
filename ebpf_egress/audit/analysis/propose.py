"""A contract for review, made of what an agent's past runs used. Nothing here applies it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import yaml

from ebpf_egress.audit.analysis.reconcile import capabilities_of
from ebpf_egress.audit.log.records import Event
from ebpf_egress.errors import EgressError
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import READ_METHODS, WRITING
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import DEFAULT_PORTS, Destination
from ebpf_egress.policy.effective import Policy, Rule
from ebpf_egress.policy.load.rule import METHODS
from ebpf_egress.policy.stored import encode_rule
from ebpf_egress.text import duration, printable

HEADROOM = 2
MAX_HOSTS_FOR_A_WILDCARD = 20
MAX_NEW_RULES = 200
REVIEW = "REVIEW"
_LEAST = {"destinations": 4, "bytes_out": 64 << 10, "names": 16, "window": 300}

_Origin = tuple[str, str, int]


class _Dumper(yaml.SafeDumper):
    """Lists of words on one line, and no anchors: a contract as a person writes it."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_words(self, items: list[object]) -> yaml.Node:
        flat = all(isinstance(item, str) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Dumper.add_representer(list, _Dumper.represent_words)


@dataclass
class Proposal:
    contract: Event
    runs: int
    notes: list[str]

    def as_yaml(self) -> str:
        lines = [f"Proposed from {self.runs} run(s), for review. Nothing has been applied.", *self.notes]
        body = yaml.dump(self.contract, Dumper=_Dumper, sort_keys=False, width=110)
        return "".join(f"# {printable(line)}\n" for line in lines) + body


@dataclass
class _Use:
    """What went through one rule, or would have been denied at one origin."""

    rule: Rule
    # For each destination that the rule declared, the folder that holds all requests to each origin.
    places: dict[Destination, dict[_Origin, paths.Segments]] = field(default_factory=dict)
    methods: set[str] = field(default_factory=set)
    capabilities: set[str] = field(default_factory=set)

    def note(self, declared: Destination, seen: Destination, event: Event) -> None:
        origins, origin = self.places.setdefault(declared, {}), (seen.scheme, seen.host, seen.port)
        folder = _folder(seen.path or ())
        if origin in origins or len(origins) <= MAX_HOSTS_FOR_A_WILDCARD:
            origins[origin] = _shared(origins.get(origin, folder), folder)
        self.methods.add(event.get("method") or "")
        self.capabilities |= capabilities_of(event)

    def narrowed(self) -> Rule:
        destinations = tuple(dict.fromkeys(to for declared in self.places for to in self._within(declared)))
        if self.rule.opaque:
            return replace(self.rule, destinations=destinations)
        methods = frozenset(self.methods) if self.methods <= set(METHODS) else None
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
            found.append(Destination(declared.scheme, host, port, folder if longer else declared.path))
        return found


def propose(agent: str, events: Iterable[Event]) -> Proposal:
    survey = _Survey()
    for event in events:
        survey.enter(event)
    if survey.latest is None:
        raise EgressError(f'the audit log has no run of the agent "{agent}" to propose from')
    return survey.proposal(survey.latest)


class _Survey:
    def __init__(self) -> None:
        self.latest: Policy | None = None
        self._runs = 0
        self._policies: dict[str, Policy] = {}
        self._declared: dict[object, _Use] = {}
        self._observed: dict[object, _Use] = {}
        self._inbound: set[int] = set()
        self._peak = dict.fromkeys(_LEAST, 0.0)
        self._ceiling = dict.fromkeys(_LEAST, 0.0)
        self._left_out = 0

    def enter(self, event: Event) -> None:
        match event["event"]:
            case "run_started":
                self._runs += 1
                self._policies[event["run_id"]] = policy = Policy.from_json(event["policy"])
                if not event.get("parent") or self.latest is None:  # A reauthorization is an exception.
                    self.latest = policy
                    for name in _LEAST:
                        limit = getattr(policy.budget, name)
                        self._ceiling[name] = max(self._ceiling[name], math.inf if limit is None else limit)
            case "widened" if before := self._policies.get(event["run_id"]):
                added = Policy.from_json(event["policy"]).rules
                self._policies[event["run_id"]] = before.widened(r for r in added if not before.rule(r.id))
            case "summary" | "run_ended" if event["run_id"] in self._policies:
                for name in _LEAST.keys() & event["budget"].keys():
                    self._peak[name] = max(self._peak[name], event["budget"][name]["used"])
                if event["event"] == "run_ended":
                    del self._policies[event["run_id"]]
            case "decision" if event["decision"] == "allow" and event["run_id"] in self._policies:
                self._allowed(event, self._policies[event["run_id"]])

    def _allowed(self, event: Event, policy: Policy) -> None:
        destination = event["destination"]
        if not destination.get("port"):
            return
        if event.get("inbound"):
            self._inbound.add(destination["port"])
        elif event.get("would_deny"):
            self._note_observed(event)
        elif rule := policy.rule(event.get("rule") or ""):
            self._note_declared(event, rule)

    def _note_declared(self, event: Event, rule: Rule) -> None:
        for seen in _readings(event):
            # The kernel's events do not say which of a rule's TCP schemes was spoken.
            fitting = (to for to in rule.destinations if to.protocol == seen.protocol)
            for declared in fitting:
                if declared.covers(seen if "scheme" in event else replace(seen, scheme=declared.scheme)):
                    key = rule.id, rule.opaque, rule.credential, rule.payload_class, rule.networks
                    use = self._declared.setdefault(key, _Use(rule))
                    use.rule = rule
                    use.note(declared, seen, event)
                    return

    def _note_observed(self, event: Event) -> None:
        seen = next(iter(_readings(event)), None)
        own = event.get("credential") == "own"
        key = seen and (replace(seen, path=None), bool(event.get("method")), own)
        if not seen or not key or (key not in self._observed and len(self._observed) >= MAX_NEW_RULES):
            self._left_out += 1
            return
        if key not in self._observed:
            purpose = f"{event['run_id']} was observed; it would be denied as {event['reason']}"
            rule = Rule("observed", (), event.get("class") or "unknown", purpose=purpose)
            if event.get("method"):
                rule = replace(rule, capabilities=frozenset(), credential=Credential() if own else None)
            self._observed[key] = _Use(rule)
        self._observed[key].note(key[0], seen, event)

    def proposal(self, latest: Policy) -> Proposal:
        rules: dict[str, Rule] = {}
        for use in (*self._declared.values(), *self._observed.values()):
            name, number = use.rule.id, 1
            while name in rules:
                name, number = f"{use.rule.id}-{number + 1}", number + 1
            rules[name] = replace(use.narrowed(), id=name)
        added = [name for name, rule in rules.items() if not _is_within(rule, latest)]
        for name in added:
            why = rules[name].purpose or "a widening or an older contract allowed it"
            rules[name] = replace(rules[name], purpose=f"{REVIEW}: {why}")
        stored = replace(latest, rules=tuple(rules.values())).to_json()
        sections = {
            "deny": [
                written
                for entry in stored["deny"]
                for written in ([_stated(entry)] if entry["id"] or entry["class"] else entry["hosts"])
            ],
            "inbound": [entry for entry in stored["inbound"] if entry["port"] in self._inbound],
            "payload_classes": {
                rule["payload_class"]: _stated(rule["payload"])
                for rule in stored["rules"]
                if "payload" in rule
            },
        }
        contract = {"version": 1, "agent": latest.agent, "budget": self._budget()}
        contract |= {"rules": [_written(rule) for rule in rules.values()], **_stated(sections)}
        notes = []
        if unused := [rule.id for rule in latest.rules if rule.id not in rules]:
            notes.append(f"Left out, as never used: {', '.join(unused)}")
        if added:
            notes.append(
                f"Marked {REVIEW}, as the agent's latest contract does not allow them: {', '.join(added)}"
            )
        if self._left_out:
            notes.append(f"{self._left_out} would-be denial(s) were too many, or could not be made a rule.")
        return Proposal(contract, self._runs, notes)

    def _budget(self) -> Event:
        """Twice the most that any run used, but no more than it was given."""
        wanted = {name: max(_LEAST[name], HEADROOM * peak) for name, peak in self._peak.items()}
        wanted["bytes_out"] = math.ceil(wanted["bytes_out"] / (64 << 10)) * (64 << 10)
        wanted["window"] = math.ceil(wanted["window"] / 60) * 60
        limits = {name: min(value, self._ceiling[name]) for name, value in wanted.items()}
        count = int(limits["bytes_out"])
        units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("", 1))
        return {
            "destinations": int(limits["destinations"]),
            "bytes_out": next(f"{count // step}{unit}" for unit, step in units if count % step == 0),
            "window": duration(limits["window"]),
            "names": int(limits["names"]),
        }


def _is_within(rule: Rule, policy: Policy) -> bool:
    own = policy.rule(rule.id)
    return bool(
        own
        and rule.capabilities <= own.capabilities
        and (own.methods is None or (rule.methods is not None and rule.methods <= own.methods))
        and all(any(declared.covers(to) for declared in own.destinations) for to in rule.destinations)
    )


def _readings(event: Event) -> list[Destination]:
    """What a decision reached, by name and by address. An agent's text never becomes a pattern."""
    destination, found = event["destination"], []
    port = destination["port"]
    scheme = event.get("scheme") or ("https" if event.get("layer") == "tls" else event.get("protocol"))
    path = paths.resolve(paths.split(event["path"])) if event.get("path") else None
    if path is not None and event["path"].endswith("/"):
        path += ("",)
    for host in filter(None, (destination.get("host"), destination.get("ip"))):
        try:
            if scheme in (*DEFAULT_PORTS, "tcp", "udp"):
                found.append(Destination(scheme, names.normal_host(host), port, path))
        except ValueError:
            break
    return found


def _folder(path: paths.Segments) -> paths.Segments:
    """A path less its last segment, which is most often an id, and less any that is no plain prefix."""
    for depth, segment in enumerate(path[:-1]):
        if not segment.replace("-", "").replace("_", "").replace(".", "").isalnum():
            return path[:depth]
    return path[:-1]


def _shared(one: paths.Segments, other: paths.Segments) -> paths.Segments:
    while other[: len(one)] != one:
        one = one[:-1]
    return one


def _written(rule: Rule) -> Event:
    """The rule as a person would write it, with no defaults."""
    fields = encode_rule(rule)
    implied = {"class": "unknown", "payload_class": "any"}
    fields = {
        name: value for name, value in fields.items() if implied.get(name) != value and name != "payload"
    }
    if rule.opaque and not any(to.host == names.ANY_HOST for to in rule.destinations):
        del fields["capabilities"]
    elif rule.opaque:
        fields["capabilities"] = ["tunnel"]
    elif rule.capabilities & WRITING or (rule.methods or READ_METHODS) - READ_METHODS:
        fields.setdefault("justification", f"{REVIEW}: say why this agent may write here")
    if len(fields["destination"]) == 1:
        fields["destination"] = fields["destination"][0]
    return fields


def _stated(fields: Event) -> Event:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}
