"""Makes the few calls to the Kubernetes API server that the agent needs."""

import http.client
import json
import os
import ssl
import threading
from typing import Any
from urllib.parse import urlencode, urlsplit

from ebpf_egress.errors import EgressError, InvalidInput

# The API server's objects stay as JSON. They never leave this package.
Json = dict[str, Any]

WAIT_SECONDS = 10
MAX_REPLY = 32 << 20
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


class ApiDown(EgressError):
    """The API server cannot serve anything for now."""


class ApiRefusal(EgressError):
    def __init__(self, code: int, status: Json) -> None:
        super().__init__(f"the API server refused: {status.get('message', code)}")
        self.code, self.reason = code, status.get("reason")
        details = status.get("details") or {}
        causes = [cause.get("reason") for cause in details.get("causes", [])]
        self.namespace_gone = "NamespaceTerminating" in causes or details.get("kind") == "namespaces"
        # A path that the server does not serve at all, as before the CRD is applied, names no object.
        self.object_gone = code == 404 and "name" in details


class Api:
    """Each thread keeps one connection."""

    def __init__(self, server: str, account_dir: str) -> None:
        url = urlsplit(server)
        if url.scheme != "https" or not url.hostname:
            raise InvalidInput(f'the API server must be an https:// URL, not "{server}"')
        self._address = url.netloc
        self._token_path = os.path.join(account_dir, "token")
        ca = os.path.join(account_dir, "ca.crt")
        try:
            self._tls = ssl.create_default_context(cafile=ca)
        except OSError as error:
            raise InvalidInput(f"{ca}: {error.strerror}; is the service account mounted?") from error
        self._local = threading.local()

    def get(self, path: str, *, metadata_only: bool = False) -> Json | None:
        try:
            return self._request("GET", path, accept=_METADATA.format("") if metadata_only else None)
        except ApiRefusal as refusal:
            if refusal.object_gone:
                return None
            raise

    def list(self, path: str, *, metadata_only: bool = False, **query: str) -> list[Json]:
        accept = _METADATA.format("List") if metadata_only else None
        return self._request("GET", f"{path}?{urlencode(query)}", accept=accept)["items"] or []

    def create(self, path: str, body: Json) -> bool:
        """Create an object, or give False if one has that name already."""
        try:
            self._request("POST", path, body)
        except ApiRefusal as refusal:
            if refusal.reason == "AlreadyExists":
                return False
            raise
        return True

    def patch(self, path: str, body: Json) -> bool:
        """Patch an object, or give False if there is no such object."""
        try:
            self._request("PATCH", path, body)
        except ApiRefusal as refusal:
            if refusal.object_gone:
                return False
            raise
        return True

    def delete(self, path: str, uid: str) -> None:
        self._request("DELETE", path, {"preconditions": {"uid": uid}})

    def _request(self, method: str, path: str, body: Json | None = None, accept: str | None = None) -> Json:
        with open(self._token_path) as token:  # The kubelet rotates it.
            headers = {"Authorization": f"Bearer {token.read().strip()}"}
        headers["Accept"] = accept or "application/json"
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers["User-Agent"] = "ebpf-egress"
        try:
            code, data = self._exchange(method, path, json.dumps(body).encode() if body else None, headers)
        except (OSError, http.client.HTTPException) as error:
            raise ApiDown(f"the API server at {self._address} does not answer: {error}") from error
        if code in (401, 429) or code >= 500:
            raise ApiDown(
                f"the API server at {self._address} answers {code} {http.client.responses.get(code)}"
            )
        if len(data) > MAX_REPLY:
            raise EgressError(f"the API server's reply to {path} is over {MAX_REPLY >> 20} MiB")
        try:
            reply: Json = json.loads(data)
        except ValueError:
            raise ApiRefusal(code, {"message": f"{code} for {path}; is the EgressRun CRD applied?"}) from None
        if code >= 300:
            raise ApiRefusal(code, reply)
        return reply

    def _exchange(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        kept: http.client.HTTPSConnection | None = getattr(self._local, "connection", None)
        self._local.connection = None
        connection = kept or http.client.HTTPSConnection(
            self._address, timeout=WAIT_SECONDS, context=self._tls
        )
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            data = response.read(MAX_REPLY + 1)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if kept and not isinstance(error, TimeoutError):
                # The server closes idle connections. Each of our writes is safe to repeat.
                return self._exchange(method, path, body, headers)
            raise
        if response.isclosed():
            self._local.connection = connection
        else:
            connection.close()
        return response.status, data


def selector(fields: dict[str, str], *more: str) -> str:
    """Build a field selector for these values, whatever characters they hold."""
    escapes = str.maketrans({"\\": "\\\\", ",": "\\,", "=": "\\="})
    return ",".join([*(f"{name}={value.translate(escapes)}" for name, value in fields.items()), *more])
