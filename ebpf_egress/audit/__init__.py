"""Keeps the audit log, analyses it and sends notifications."""
