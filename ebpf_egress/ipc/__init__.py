"""Carries messages and sockets between the daemon and its broker workers."""
