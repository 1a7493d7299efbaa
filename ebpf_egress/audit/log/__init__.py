"""Writes, indexes, queries and verifies the hash-chained log."""
