"""Defines the errors that a user is meant to read. Each message says what is wrong and how to mend it."""


class EgressError(Exception):
    """An operation failed or was refused."""

    exit_code = 1


class InvalidInput(EgressError):
    """A command was used wrongly, or a file is invalid."""

    exit_code = 2


class CannotEnforce(EgressError):
    """This node cannot enforce, so the workload must not start."""


class DaemonDown(EgressError):
    """No daemon answers on this node's control socket."""


class UnknownRun(InvalidInput):
    """This node has no run of that id."""

    @classmethod
    def named(cls, run_id: str) -> "UnknownRun":
        return cls(f'there is no run "{run_id}" on this node; `ebpf-egress status --all` lists them')
