"""Contracts, run specs and decide(): pure, with no I/O and no root."""
