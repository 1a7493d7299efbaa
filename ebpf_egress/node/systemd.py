"""Tells systemd how the daemon is, if systemd started it."""

import logging
import os
import socket

logger = logging.getLogger(__name__)


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
            try:
                link.sendto(message.encode(), address.replace("@", "\0", 1) if address[0] == "@" else address)
            except OSError as error:
                logger.warning("cannot tell systemd %s: %s", message, error.strerror)
