"""This is the only package that knows a map, a program or a hook. It gives the others plain values."""
