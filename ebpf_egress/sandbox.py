"""Calls for tools inside a sandbox."""
