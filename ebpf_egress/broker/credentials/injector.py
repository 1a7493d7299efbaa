"""Defines how one kind of credential is put into a request."""

from typing import Protocol

from ebpf_egress.broker.http.messages import RequestHead


class Injector(Protocol):
    """To add a kind, implement this in a module of its own and choose it in `kinds.injector_for`."""

    def inject(self, request: RequestHead, secret: bytes) -> None:
        """Put the secret into the request, or raise `Refused`.

        The request has been allowed, and this is the shallow copy of it that goes upstream, so nothing that
        is set on it reaches the audit log. Several injectors can be applied to the same copy in turn.
        The copy has its own list of headers, without those that the rule replaces.
        """
