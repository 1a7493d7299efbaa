"""Makes and checks `checkpoint` records. Each signs the record before it, and so all that came earlier."""

import json

from ebpf_egress.audit.log import keys
from ebpf_egress.audit.log.records import ChainHead
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Checkpoint


class CheckpointSigner:
    def __init__(self, key: keys.NodeKey) -> None:
        self.problem: str | None = None
        """This says why the last checkpoint could not be signed."""
        self._key = key

    def sign(self, checkpoint: Checkpoint, head: ChainHead, node: str, now: str) -> bool:
        """Fill in the checkpoint that follows `head`, or give False. The log then goes on unsigned."""
        try:
            key = self._key.current()
        except EgressError as error:
            self.problem = str(error)
            return False
        self.problem = None
        checkpoint.seq, checkpoint.prev, checkpoint.node, checkpoint.ts = head.seq + 1, head.hash, node, now
        checkpoint.key, checkpoint.endorsements = key.public, key.endorsements
        checkpoint.signature = key.sign(_message(checkpoint))
        return True


def is_genuine(checkpoint: Checkpoint) -> bool:
    """Say whether the key that the checkpoint names signed it, at this place in the chain."""
    return keys.is_signed(checkpoint.key, checkpoint.signature, _message(checkpoint))


def _message(c: Checkpoint) -> bytes:
    fields = c.node, c.seq, c.ts, c.prev, c.retention, c.max_bytes, c.last_file_ended
    return b"ebpf-egress checkpoint v1\n" + json.dumps(fields, separators=(",", ":")).encode()
