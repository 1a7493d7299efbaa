"""Tells systemd how the daemon is, if systemd started it, and asks it how the node is."""

import asyncio
import logging
import os
import socket
import subprocess

ANSWER_SECONDS = 5

logger = logging.getLogger(__name__)


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
            try:
                link.sendto(message.encode(), address.replace("@", "\0", 1) if address[0] == "@" else address)
            except OSError as error:
                logger.warning("cannot tell systemd %s: %s", message, error.strerror)


async def is_shutting_down() -> bool:
    """Say whether the node is on its way to a reboot or power-off. Without systemd, we cannot tell."""
    command = ["systemctl", "is-system-running"]
    try:
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.stdout.strip() == b"stopping"
