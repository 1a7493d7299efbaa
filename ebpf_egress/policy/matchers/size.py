"""The matcher for a payload class's `max_bytes`."""

from dataclasses import dataclass
from typing import ClassVar

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.protocol import RequestContent


@dataclass(frozen=True)
class SizeMatcher:
    """Bounds the decompressed body. It asks for no buffering, since a plain body is counted as it passes."""

    max_bytes: int
    reads_head: ClassVar[bool] = False
    reads_body: ClassVar[bool] = False

    def refusal(self, content: RequestContent) -> Reason | None:
        return Reason.PAYLOAD_TOO_LARGE if len(content.body) > self.max_bytes else None
