"""Reads the shares of a budget: one rule's own, and those of classes."""

from dataclasses import replace

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place, quoted
from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.rules import Rule

RULE_BUDGET_KEYS = ("bytes_out", "requests", "separate")
CLASS_SHARE_KEYS = ("bytes_out", "destinations")
MOST_CLASS_SHARES = 256

_size, _count = scalars.limit(scalars.size), scalars.limit(scalars.count)
_truth = scalars.one_of(("true", "false", "yes", "no", "on", "off"))


def with_share(rule: Rule, rule_fields: Fields) -> Rule:
    """Give the rule with what its `budget` states."""
    fields = rule_fields.section("budget", RULE_BUDGET_KEYS)
    rule = replace(
        rule,
        bytes_out=fields.get("bytes_out", _size),
        requests=fields.get("requests", _count),
        separate=fields.get("separate", _truth) in ("true", "yes", "on"),
    )
    unseen = next((to for to in rule.destinations if not rule.inspects(to)), None)
    remedy = "give the rule a path or methods" if unseen and unseen.is_web else "use https:// with a path"
    if unseen and rule.requests is not None:
        message = f"requests: {unseen} is not inspected, so its requests cannot be counted; {remedy}"
        fields.complain(message, fields.at("requests").line)
    if rule.separate:
        line = fields.at("separate").line
        if rule.bytes_out is None:
            fields.complain("separate needs a limit of its own, such as bytes_out: 500MiB", line)
        if unseen:
            fields.complain(f"separate needs an inspected rule, and {unseen} is not; {remedy}", line)
        if wild := next((to for to in rule.destinations if "*" in str(to)), None):
            fields.complain(f"separate needs a destination with no wildcard, and {wild} has one", line)
    return rule


def read_class_shares(budget: Fields) -> dict[ClassShare, Place]:
    classes = budget.section("classes", None)
    if len(classes.nodes) > MOST_CLASS_SHARES:
        classes.complain(f"at most {MOST_CLASS_SHARES} classes can have a share")
    shares: dict[ClassShare, Place] = {}
    for written, fields in classes.sections(CLASS_SHARE_KEYS):
        try:
            name = scalars.lower_slug(written.strip())
        except ValueError as error:
            fields.complain(str(error))
            continue
        if any(share.name == name for share in shares):
            fields.complain(f"the class {quoted(name)} has a share already")
        if fields.is_mapping and not fields.nodes:
            fields.complain("give bytes_out, destinations or both")
        share = ClassShare(name, fields.get("bytes_out", _size), fields.get("destinations", _count))
        shares[share] = fields.place
    return shares
