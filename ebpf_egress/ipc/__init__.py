"""Carries messages and sockets between the daemon, its broker workers and its descriptor store."""
