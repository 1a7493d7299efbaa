"""Keeps the last good copy of each contract in the mounted ConfigMap."""

import logging
import os
import time

from ebpf_egress.client import calls
from ebpf_egress.config.sources import Source
from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.policy.load.assemble import assemble

log = logging.getLogger(__name__)


class ContractCache:
    """Each file stands alone, so one team's typing error does not hold back another's change."""

    def __init__(self, offered_dir: str, kept_dir: str) -> None:
        self._offered_dir, self._kept_dir = offered_dir, kept_dir
        self._seen: dict[str, bytes] = {}
        self._alerts: dict[str, str] = {}
        os.makedirs(kept_dir, exist_ok=True)

    def update(self) -> None:
        offered = _yaml_files(self._offered_dir)
        for name in (self._seen.keys() | _yaml_files(self._kept_dir)) - offered:
            self._seen.pop(name, None)
            if os.path.exists(kept := os.path.join(self._kept_dir, name)):
                os.unlink(kept)
                log.info("contract %s is withdrawn", name)
        for name in sorted(offered):
            data = files.read(os.path.join(self._offered_dir, name))
            if data is not None and data != self._seen.get(name):
                self._take(name, data)
                self._seen[name] = data

    def raise_alerts(self) -> None:
        """This is separate from `update`, since the daemon may be down when a bad file arrives."""
        for name, message in list(self._alerts.items()):
            calls.alert("bad-contract", message)
            del self._alerts[name]

    def _take(self, name: str, data: bytes) -> None:
        kept = os.path.join(self._kept_dir, name)
        try:
            assemble({"contracts": [name]}, lambda _: [Source(name, data)], time.time())
        except InvalidInput as error:
            outcome = "its last good version stays in use" if os.path.exists(kept) else "no pod can use it"
            self._alerts[name] = f"contract {name} is invalid, so {outcome}: {error}"
            log.warning("%s", self._alerts[name])
            return
        if data != files.read(kept):
            files.replace(kept, data)
            log.info("contract %s is in use", name)


def _yaml_files(folder: str) -> set[str]:
    return {name for name in os.listdir(folder) if name.endswith((".yaml", ".yml")) and name[0] != "."}
