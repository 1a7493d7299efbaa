"""Renders one run, or one agent over a period, as an HTML page or as Markdown."""
