"""What enforcement costs, measured in the lab beside its peers. See docs/performance.md."""
