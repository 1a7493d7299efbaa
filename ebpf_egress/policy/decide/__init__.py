"""Gives the verdict on a request, a name or an address."""
