"""Turns other tools' allowlists into contracts. What cannot be carried over is left out, and noted."""
