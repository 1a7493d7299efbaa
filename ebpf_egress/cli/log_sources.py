"""Opens the logs that a command's flags name, and says how far their chains were checked."""

import argparse
import sys

from ebpf_egress.audit.log import keys
from ebpf_egress.audit.log.copies import LogCopy, NoLog, log_folders
from ebpf_egress.config import settings
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.text import printable


def folders(args: argparse.Namespace, may_be_empty: bool = False) -> list[str]:
    """With `may_be_empty`, one folder with no log is only warned of. The first release's `log` took one."""
    try:
        return log_folders(args.dir) if args.dir else [settings.load().audit_dir]
    except NoLog as error:
        if not may_be_empty or len(args.dir) > 1:
            raise
        print(printable(str(error)), file=sys.stderr)
        return list(args.dir)


def open_logs(args: argparse.Namespace, whole: bool = False, may_be_empty: bool = False) -> list[LogCopy]:
    trusted = keys.read_public(args.key)
    return [LogCopy(folder, trusted, whole) for folder in folders(args, may_be_empty)]


def log_with_run(args: argparse.Namespace, run: str, whole: bool = False) -> LogCopy:
    """Give the one log that has this run. Of several copies of one node's, that is the latest."""
    logs = open_logs(args, whole)
    having = [log for log in logs if any(log.events(run=run, until=args.until, last=1))]
    if not having:
        for log in logs:
            if not log.chain()["ok"]:
                say_chain(log)
        raise EgressError(f'the audit log has no run "{run}"; see `ebpf-egress status --all`')
    if len(nodes := sorted({log.node for log in having})) > 1:
        raise InvalidInput(
            f'a run "{run}" is in the logs of {" and ".join(nodes)}; give --dir for one of them'
        )
    return max(having, key=lambda log: log.last.seq if log.last else 0)


def say_chain(log: LogCopy) -> None:
    """Say what was checked. Off a terminal that goes to standard error, so the output can be piped."""
    if log.last or not log.chain()["ok"]:
        print(
            printable(f"{log.node or log.folder}: {log.chain()['message']}"),
            file=sys.stdout if sys.stdout.isatty() else sys.stderr,
        )
