"""Admits only as many runs as the daemon has file descriptors for, now and after a restart."""

import contextlib
import resource

from ebpf_egress.errors import CannotEnforce

# A sandbox has four listeners, and either a network namespace or a `run` that waits on the control socket.
FOR_EACH_RUN = 5
# These are for the maps, programs, log, workers, upstream lookups and callers.
FOR_THE_DAEMON = 160


def require_room(runs: int) -> None:
    """Make sure that the daemon can serve this many runs, raising its own limit if it may."""
    needed = FOR_THE_DAEMON + FOR_EACH_RUN * runs
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed <= soft:
        return
    with contextlib.suppress(ValueError, OSError):  # Raising the hard limit takes CAP_SYS_RESOURCE.
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, max(needed, hard)))
        return
    raise CannotEnforce(
        f"the daemon may open {hard} file descriptors, and {runs} runs need {needed}; "
        "raise LimitNOFILE or `ulimit -n`, or finish and detach some runs"
    )
