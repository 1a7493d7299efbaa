"""Reduces a URL to the little of it that a host's rules can tell apart, so that a verdict can be kept.

Two requests with no body that differ only in their URLs, and whose URLs have the same signature, get the
same decision from `decide()` for as long as the same rules are live.
"""

import re

from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.index import PathTree, RuleIndex
from ebpf_egress.policy.payloads import PayloadClass
from ebpf_egress.policy.request import RequestFacts

MOST_EXCEPTING = 8
# Every origin reads such a path in one way, provided that it holds no "..".
_PLAIN_PATH = re.compile(r"(?:/[A-Za-z0-9_~+,=:@-][A-Za-z0-9._~+,=:@-]*)*/?")


class UrlMatcher:
    """This is compiled once from the rules for one host and port."""

    def __init__(self, index: RuleIndex, host: str, port: int) -> None:
        self._trees: list[PathTree] = []
        self._excepting: list[Destination] = []
        self._payloads: list[PayloadClass] = []
        self._reads_whole_url = False
        for group in index.matching_hosts(host):
            self._trees += group.trees_at(port)
            self._excepting += group.excepting[: MOST_EXCEPTING + 1]
            self._payloads += group.bodyless.values()
            self._reads_whole_url |= group.reads_whole_url
        self._reads_whole_url |= len(self._excepting) > MOST_EXCEPTING

    def signature(self, path: str, request: RequestFacts) -> list[object] | None:
        """Give None if only the very same URL is sure to get the same decision."""
        if self._reads_whole_url or ".." in path or not _PLAIN_PATH.fullmatch(path):
            return None
        segments = path[1:].split("/")
        named = 0
        for tree in self._trees:
            named = max(named, tree.depth_of(segments))
        # After the segments that a rule names, `exact` tells only nothing and one slash from anything more.
        ends = len(segments) == named or (len(segments) == named + 1 and not segments[named])
        signature: list[object] = ["/".join(segments[:named]), named, ends]
        for destination in self._excepting:
            signature.append(destination.excepts(tuple(segments)))
        for payload in self._payloads:
            signature.append(payload.head_refusal(request))
        return signature
