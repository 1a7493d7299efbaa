"""The HTTP broker: it judges each request of an inspected flow."""
