"""A closed network of namespaces, for the demo, tests and benchmarks."""
