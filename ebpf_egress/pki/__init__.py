"""This package keeps the node's certificate authority, and the trust stores that sandboxes are given."""
