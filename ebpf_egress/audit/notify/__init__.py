"""Tells operators of alerts and of runs that have ended."""
