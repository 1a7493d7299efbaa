"""Speaks to the node's upstream proxy, for the broker and for the requests that the node makes itself."""
