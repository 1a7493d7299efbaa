"""Checks what a request carries. Nothing here does I/O, so a large body can be checked in a thread."""
