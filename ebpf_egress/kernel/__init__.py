"""The only code that knows a map, a program or a hook."""
