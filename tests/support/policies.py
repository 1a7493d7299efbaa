"""Builds policies from text, with no files."""

from datetime import datetime
from textwrap import dedent

import pytest
import yaml

from ebpf_egress.config.sources import PolicyError
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.review.explain import DescribedRequest, explain
from tests.support.paths import REPOSITORY

EXAMPLES = REPOSITORY / "configs/contracts"
NOW = datetime.fromisoformat("2027-01-01T00:00:00Z").timestamp()
DAY = 86400


def reader(files):
    """A path that is not a file is the folder of all that start with it."""
    data = {name: text if isinstance(text, bytes) else dedent(text).encode() for name, text in files.items()}
    return lambda path: [(name, data[name]) for name in data if name == path or name.startswith(f"{path}/")]


def contract(*rules, top=""):
    """Each rule is the inside of a flow mapping. They are r1, r2... unless they give an id, from line 4."""
    lines = [f"- {{{rule if 'id:' in rule else f'id: r{n}, {rule}'}}}\n" for n, rule in enumerate(rules, 1)]
    return f"version: 1\nagent: a\nrules:\n{''.join(lines)}{dedent(top)}\n"


def load(text, *, files=None, require=(), **flags):
    text = yaml.safe_dump(text) if isinstance(text, dict) else text
    return assemble({"contracts": ["c.yaml"]} | flags, reader({"c.yaml": text} | (files or {})), NOW, require)


def policy(*rules, top="", **flags):
    return load(contract(*rules, top=top), **flags)


def error(make, *args, **options):
    with pytest.raises(PolicyError) as caught:
        make(*args, **options)
    return str(caught.value)


def ask(policy, line, *headers, now=NOW, **facts):
    method, _, url = line.rpartition(" ")
    return explain(policy, DescribedRequest(url, method or None, headers, **facts), now)


def reason(policy, line, *headers, **facts):
    return ask(policy, line, *headers, **facts)["reason"]
