"""Tools for reviewing a contract: validate, explain, diff. A run needs none of them."""
