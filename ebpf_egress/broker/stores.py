"""Keeps a daemon of the first release starting runs after the package is upgraded underneath it.

That daemon runs this module to write the trust stores. Nothing in this release imports it.
"""

from ebpf_egress.pki.stores import main

if __name__ == "__main__":
    main()
