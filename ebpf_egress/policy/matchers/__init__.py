"""Checks the bytes of a request's body against a rule."""
