"""Ready-made rules for common services. A version of a preset never changes once it is released."""
