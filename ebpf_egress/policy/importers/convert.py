"""Works out which tool a file is from, and reads each allowlist in it."""

import re
from collections import Counter
from collections.abc import Iterator

from ebpf_egress.config import document, json_document, scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import PolicyError, Problem, Source, quoted, refusal, suggestion
from ebpf_egress.policy.importers import cilium, openshell, proxies
from ebpf_egress.policy.importers.draft import Draft, items, mapping, text

FORMATS = ("list", "smokescreen", "sandbox-runtime", "cilium", "openshell", "workflow")

_STRUCTURED = re.compile(r'^\s*(\{|\[\s*([{"\]]|$)|-?\s*[\w"-]+:(\s|$))', re.MULTILINE)
_LIST_KEYS = ("endpoints", "allowed-endpoints")
_IDENTIFYING_KEYS = {
    "cilium": {"apiVersion"},
    "smokescreen": {"services", "default"},
    "sandbox-runtime": {"network", "allowedDomains", "sandbox"},
    "workflow": {"jobs", "runs"},
    "openshell": {"network_policies", "endpoints"},
    "list": set(_LIST_KEYS),
}


def convert(source: Source, format: str | None = None, deep_wildcards: bool = False) -> list[Draft]:
    """Return a draft for each service, policy or list in the file. Number those with no unique name."""
    content = document.decode(source)
    if format in (None, "list") and not (_STRUCTURED.search(content) or json_document.is_json(content)):
        entries = list(proxies.plain_lines(source.name, content))
        drafts = [proxies.plain_list(Draft(source.name, ""), entries, deep_wildcards)] if entries else []
    else:
        problems: list[Problem] = []
        documents = json_document.parse_all(source, problems)
        if problems:
            raise PolicyError(problems)
        drafts = _structured(source.name, documents, format, deep_wildcards)
    if not drafts:
        raise refusal(f"found no allowlist; the formats are {', '.join(FORMATS)}", source.name)
    uses = Counter(draft.name for draft in drafts)
    for number, draft in enumerate(drafts, 1):
        if uses[draft.name] > 1 or (not draft.name and len(drafts) > 1):
            draft.name = f"{draft.name}-{number}".lstrip("-")
    return drafts


def select(drafts: list[Draft], name: str | None) -> Draft:
    """Choose one draft. Joining several would give each the reach of all."""
    known = [draft.name for draft in drafts]
    if name is None and len(drafts) > 1:
        listed = ", ".join(known) if len(known) <= 8 else f"{', '.join(known[:3])}, ... {known[-1]}"
        advice = "choose one with --select NAME, or write them all with --output FOLDER/"
        raise refusal(f"it holds {len(drafts)} allowlists ({listed}); {advice}", drafts[0].file)
    chosen = [draft for draft in drafts if name in (None, draft.name)]
    if len(chosen) != 1:
        cause = "several allowlists are" if chosen else "no allowlist is"
        hint = "" if chosen else suggestion(name or "", filter(None, known))
        raise refusal(f"{cause} named {quoted(name or '')}{hint}", drafts[0].file)
    return chosen[0]


def agent_name(draft: Draft) -> str:
    stem = re.split(r"[/\\]", draft.file)[-1].lstrip(".").partition(".")[0]
    name = f"{stem}-{draft.name}" if draft.name.isdigit() else draft.name or stem
    return scalars.as_slug(name, "imported")


def _structured(file: str, documents: list[YamlNode], format: str | None, deep: bool) -> list[Draft]:
    records = [record for node in documents for record in items(node)]
    if format in (None, "list") and records and all(isinstance(node.value, str) for node in records):
        return [proxies.plain_list(Draft(file, ""), records, deep)]
    keys = {key for record in records for key in mapping(record)}
    if not format:
        format = next((name for name, known in _IDENTIFYING_KEYS.items() if keys & known), None)
        if format == "openshell" and not any(openshell.is_policy(mapping(record)) for record in records):
            format = "list"
    if format == "cilium":
        return list(cilium.policies(file, documents))
    found = [
        mapping(record) for record in records if format and _IDENTIFYING_KEYS[format] & set(mapping(record))
    ]
    if format == "smokescreen":
        return [draft for acl in found for draft in proxies.smokescreen(file, acl)]
    if format == "sandbox-runtime":
        listing = (each for each in found if "sandbox" not in each or "network" in mapping(each["sandbox"]))
        return [proxies.sandbox_runtime(Draft(file, ""), settings) for settings in listing]
    if format == "openshell":
        return [openshell.policy(file, record) for record in found]
    if format == "workflow":
        return [draft for workflow in found for draft in _jobs(file, workflow, deep)]
    return [proxies.plain_list(Draft(file, ""), _endpoints(record), deep) for record in found]


def _jobs(file: str, workflow: dict[str, YamlNode], deep: bool) -> Iterator[Draft]:
    """Yield the list of each job that has a step with `allowed-endpoints`, as Harden-Runner's does."""
    jobs = {"": workflow["runs"]} if "runs" in workflow else mapping(workflow["jobs"])
    for name, job in jobs.items():
        for step in items(mapping(job).get("steps")):
            if "allowed-endpoints" in (inputs := mapping(mapping(step).get("with"))):
                yield proxies.plain_list(Draft(file, name), _endpoints(inputs), deep)


def _endpoints(record: dict[str, YamlNode]) -> list[YamlNode]:
    nodes = [node for key in _LIST_KEYS for node in items(record.get(key))]
    return [YamlNode(node.line, word) for node in nodes for word in text(node).split() or [""]]
