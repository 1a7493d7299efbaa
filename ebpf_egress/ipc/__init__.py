"""The channel between the daemon and its broker workers."""
