"""Judges a request's head, its body and its response."""
