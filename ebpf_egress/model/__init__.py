"""The types that every process shares. Nothing here does I/O."""
