"""This package checks what the running daemon depends on, for `status`, `doctor`, the metrics and alerts."""
