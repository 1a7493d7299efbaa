"""The interface hook: tc programs on the host side of a veth or tap."""
