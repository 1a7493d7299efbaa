"""Turns contracts, run specs and flags into one run's policy."""
