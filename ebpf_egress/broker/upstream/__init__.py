"""Opens and keeps the connections to origins."""
