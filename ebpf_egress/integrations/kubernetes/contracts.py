"""Keeps the last good copy of each contract in the mounted ConfigMap."""

import logging
import os
import time

from ebpf_egress.client import calls
from ebpf_egress.config.sources import Source
from ebpf_egress.errors import InvalidInput
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.load.include import check_rule_set, included_rule_sets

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
        read = {name: files.read(os.path.join(self._offered_dir, name)) for name in sorted(offered)}
        sources = [Source(name, data) for name, data in read.items() if data is not None]
        changed = [source for source in sources if source.data != self._seen.get(source.name)]
        if not changed:
            return
        rule_sets = included_rule_sets(sources)
        # A contract is checked against the rule sets that are kept, so those come first.
        for source in sources if rule_sets else changed:
            if source.name in rule_sets:
                self._take(source, self._offered_dir, is_rule_set=True)
        for source in sources if rule_sets else changed:
            if source.name not in rule_sets:
                self._take(source, self._kept_dir, is_rule_set=False)
        self._seen |= dict(changed)

    def raise_alerts(self) -> None:
        """This is separate from `update`, since the daemon may be down when a bad file arrives."""
        for name, message in list(self._alerts.items()):
            calls.alert("bad-contract", message)
            del self._alerts[name]

    def _take(self, source: Source, included_from: str, *, is_rule_set: bool) -> None:
        name, data = source
        kept = os.path.join(self._kept_dir, name)

        def read(path: str) -> list[Source]:
            """Only the ConfigMap's own files can be included, since a message may quote what is read."""
            path = path.removeprefix("./")
            if not path.endswith((".yaml", ".yml")) or os.path.dirname(path):
                raise InvalidInput(f"{path}: only a file of the same ConfigMap can be included")
            found = data if path == name else files.read(os.path.join(included_from, path))
            if found is None:
                raise InvalidInput(f"{path}: the ConfigMap has no valid file of this name")
            return [Source(path, found)]

        try:
            if is_rule_set:
                check_rule_set(name, read)
            else:
                assemble({"contracts": [name]}, read, time.time())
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
