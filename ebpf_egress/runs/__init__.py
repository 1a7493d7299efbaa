"""A run's lifecycle, its reach in the kernel, and the launcher."""
