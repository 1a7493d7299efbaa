"""Adds a contract's `env` placeholders to the variables of a sandbox that something else starts."""

import time

from ebpf_egress.config.files import read_sources
from ebpf_egress.config.sources import PolicyError
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.replies import TrustReply
from ebpf_egress.policy.load.assemble import assemble


def with_placeholders(trust: TrustReply, flags: PolicyFlags) -> TrustReply:
    try:
        placeholders = assemble(flags, read_sources, time.time()).placeholders
    except PolicyError:
        return trust  # The attach that follows refuses these flags, and says why.
    return TrustReply(env=placeholders | trust["env"], files=trust["files"], mounts=trust["mounts"])
