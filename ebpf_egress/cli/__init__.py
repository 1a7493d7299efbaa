"""One file per command group. Parsing and printing only."""
