"""Adds a rule's credential to the requests that the rule allows."""
