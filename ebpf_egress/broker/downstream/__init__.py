"""Serves the connections that come from the agent."""
