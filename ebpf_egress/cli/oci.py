"""Container engines call the commands `oci hook` and `oci runtime`."""

import argparse
import sys
import syslog

from ebpf_egress.errors import EgressError
from ebpf_egress.integrations import oci, oci_runtime
from ebpf_egress.text import printable


def configure_oci(parser: argparse.ArgumentParser) -> None:
    roles = parser.add_subparsers(dest="role", required=True)
    hook = roles.add_parser("hook", help="a precreate or createRuntime hook; reads JSON on standard input")
    hook.add_argument("--syslog", action="store_true", help="log a refusal, for engines that drop stderr")
    runtime = roles.add_parser("runtime", help="an OCI runtime that enforces, then calls the real one")
    runtime.add_argument("--runtime", default="runc", metavar="PROGRAM", help="the real one (default: runc)")
    runtime.add_argument("--contract", metavar="NAME", help="put every container under this contract")
    runtime.add_argument("words", nargs="*", metavar="ARGUMENT", help="the runtime's arguments, after --")
    for role in (hook, runtime):
        role.add_argument("--config", metavar="FILE", help="node settings; engines pass on no environment")


def oci_command(args: argparse.Namespace) -> int:
    if args.role == "runtime":
        oci_runtime.wrap(args.runtime, args.words, args.contract, args.config)
    try:
        spec = oci.hook(sys.stdin.buffer.read(), args.config)
    except EgressError as error:
        if args.syslog:
            syslog.openlog("ebpf-egress")
            syslog.syslog(syslog.LOG_ERR, f"a container was refused: {printable(error)}")
        raise
    if spec is not None:
        print(spec)
    return 0
