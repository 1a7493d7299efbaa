"""Fetches the credentials that the node does not store, and shares them with the broker."""
