"""The `demo` command shows an agent being enforced in a closed lab."""

import argparse


def configure_demo(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs root and curl, uses no real network, and leaves nothing behind."


def demo_command(args: argparse.Namespace) -> int:
    from ebpf_egress.lab.demo import show

    show()
    return 0
