"""Puts statuses and events into words. The text may be an agent's, so callers must escape it."""
