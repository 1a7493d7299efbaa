"""The benchmarks share this harness. A benchmark is a module in `benchmarks/` with a function like this:

    def rows(plan: Plan) -> Iterator[Row]:
        with Lab() as lab:
            ...
            found = plan.interleave(ours=measure_ours, peer=measure_peer)
            yield Row("Lookups", "queries/s", found["ours"], "dnsmasq", found["peer"], at_least=0.5)

A measurement returns one figure, and raises if anything that it counted was not a success.
`load.py` has load generators and `servers.py` real servers.
"""

from benchmarks.harness.measure import Plan, Row, percentile

__all__ = ["Plan", "Row", "percentile"]
