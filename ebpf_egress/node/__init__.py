"""Settings, the daemon and its control API: wires the rest together."""
