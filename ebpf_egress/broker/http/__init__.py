"""Frames HTTP/1.1 and HTTP/2, for both sides of the broker."""
