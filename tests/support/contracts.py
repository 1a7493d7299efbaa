"""These helpers give a run its policy, as flags or as a contract file."""

import json
import uuid


def allow(*destinations):
    """Return an `--allow` flag for each destination."""
    return [word for destination in destinations for word in ("--allow", destination)]


def write_contract(lab, *rules, **keys):
    """Write a contract for the agent "tester" to a new file, and return its path.

    A rule that has no id gets `rule-N`, where N counts from zero.
    """
    rules = [{"id": f"rule-{number}", **rule} for number, rule in enumerate(rules)]
    document = {"version": 1, "agent": "tester", "rules": rules, **keys}
    return lab.write(f"contract-{uuid.uuid4().hex[:8]}.yaml", json.dumps(document, indent=1))


def contract_flags(lab, *rules, **keys):
    """Write a contract, and return the flags that name it."""
    return "-c", write_contract(lab, *rules, **keys)
