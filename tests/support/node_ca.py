"""Lets an agent in an attached sandbox, which is given no trust variables, use inspected rules."""


def trust_node_ca(lab):
    """Add the node's CA to the system's bundle in the lab."""
    with (lab.dir / "system-trust.pem").open("a") as bundle:
        bundle.write(lab.egress("ca", check=True).stdout)


def fetch(agent, host, path="/"):
    """Make a GET request over TLS, and return its status."""
    return agent.request("GET", f"https://{host}{path}")
