"""Copies the audit log to other places as it grows."""
