"""These measure what enforcement costs, in the lab and beside its peers. See docs/performance.md."""
