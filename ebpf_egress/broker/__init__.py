"""The broker judges each HTTP request of an inspected rule, and splices the tunnels that it is given."""
