"""Runs, from admission to their end: the pure lifecycle, the manager that carries it out, and the store."""
