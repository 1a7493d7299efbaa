"""Compares what runs did with their contracts and with their past."""
