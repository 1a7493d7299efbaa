"""The interface hook is a pair of tc programs on the host side of a veth or tap."""
