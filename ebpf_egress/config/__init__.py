"""The YAML reader, the node's settings and the places of its files."""
