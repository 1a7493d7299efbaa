"""Moves bytes over TCP and TLS, with back-pressure and a fair share for each run."""
