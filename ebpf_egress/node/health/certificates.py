"""Checks the node's CA and the `upstream_ca` file. Each is parsed again only when it has changed."""

import time
from collections.abc import Iterator

from ebpf_egress.errors import EgressError
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.pki.validity import Validity, ValidityCache

NOTICE_SECONDS = 30 * 86400
# An upstream CA may be short-lived by design, so it gets notice only for this share of its life.
NOTICE_SHARE = 0.1
CA_OK = "valid and matching its key, or yet to be made"
UPSTREAM_CA_OK = "valid, or not set"


class CertificateChecks:
    def __init__(self, ca_dir: str, upstream_ca: str | None) -> None:
        self._ca_dir, self._upstream_ca = ca_dir, upstream_ca
        self._cache = ValidityCache()

    def node_ca(self) -> Iterator[HealthFinding]:
        replace = f"remove {self._ca_dir} to make a new CA, then restart the sandboxes that trust the old one"
        try:
            validity = self._cache.of_node_ca(self._ca_dir)
        except EgressError as error:
            yield HealthFinding("fail", f"{error}, so inspected HTTPS fails", f"mend that, or {replace}")
            return
        if validity is None:
            return
        now, name = time.time(), "the node's CA"
        if now < validity.not_before:
            yield HealthFinding("fail", f"{name} {_state(validity, now)}", f"set the clock, or {replace}")
        elif now > validity.not_after:
            yield HealthFinding("fail", f"{name} {_state(validity, now)}, so inspected HTTPS fails", replace)
        elif now > validity.not_after - NOTICE_SECONDS:
            yield HealthFinding("warn", f"{name} {_state(validity, now)}", replace)

    def upstream_ca(self) -> Iterator[HealthFinding]:
        if not (path := self._upstream_ca):
            return
        remedy = "put the current PEM certificates of the origins' CAs in that file"
        try:
            certificates = self._cache.of_bundle(path)
        except EgressError as error:
            yield HealthFinding("fail", f"upstream_ca {error}", remedy)
            return
        now = time.time()
        any_valid = any(each.not_before <= now <= each.not_after for each in certificates)
        renewed = {each.subject for each in certificates if each.not_before <= now <= _notice_from(each)}
        for each in certificates:
            if each.subject not in renewed:
                cause = f'"{each.subject}" in upstream_ca {path} {_state(each, now)}'
                yield HealthFinding("warn" if any_valid else "fail", cause, remedy, each.subject)


def _notice_from(validity: Validity) -> float:
    return validity.not_after - min(NOTICE_SECONDS, NOTICE_SHARE * (validity.not_after - validity.not_before))


def _state(validity: Validity, now: float) -> str:
    if now < validity.not_before:
        return f"is not valid until {_date(validity.not_before)}"
    return f"{'expired' if now > validity.not_after else 'expires'} on {_date(validity.not_after)}"


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(moment))
