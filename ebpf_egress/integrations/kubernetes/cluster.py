"""Reads the few facts about the cluster that decide whether this node can enforce."""

import time

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes.api import Api, ApiRefusal, Json
from ebpf_egress.integrations.kubernetes.datapaths import Datapath
from ebpf_egress.integrations.kubernetes.pods import GATE

FELIX = "/apis/crd.projectcalico.org/v1/felixconfigurations"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"


class Cluster:
    """Any thread may ask. The CNI's configuration is kept for `max_age` seconds."""

    def __init__(self, api: Api, node: str, cilium_namespace: str, max_age: float) -> None:
        self._api, self._node, self._cilium_namespace, self._max_age = api, node, cilium_namespace, max_age
        self._kept: tuple[float, Datapath] | None = None

    def datapath(self) -> Datapath:
        if self._kept is None or time.monotonic() - self._kept[0] > self._max_age:
            cilium = self._find(f"/api/v1/namespaces/{self._cilium_namespace}/configmaps/cilium-config")
            felix = self._find(f"{FELIX}/default")
            own = self._find(f"{FELIX}/node.{self._node}") if felix else None
            settings = (felix or {}).get("spec", {}) | (own or {}).get("spec", {})
            found = Datapath(cilium.get("data", {}) if cilium else None, settings.get("bpfEnabled", False))
            self._kept = time.monotonic(), found
        return self._kept[1]

    def check_api(self) -> None:
        """No run starts without the API server."""
        self._api.get(f"/api/v1/nodes/{self._node}", metadata_only=True)

    def check_admission(self) -> None:
        """A gate holds only the pods that have one, so the API server must be refusing the others."""
        policy = self._find(f"{ADMISSION}/validatingadmissionpolicies/{GATE}")
        binding = self._find(f"{ADMISSION}/validatingadmissionpolicybindings/{GATE}")
        if not policy or not binding or "Deny" not in binding["spec"]["validationActions"]:
            raise CannotEnforce(
                f"the ValidatingAdmissionPolicy {GATE} is not in force, so a pod with a contract can leave "
                "out the gate; apply the manifests again"
            )

    def _find(self, path: str) -> Json | None:
        try:
            return self._api.get(path)
        except ApiRefusal as refusal:
            if refusal.code == 404:  # The cluster does not have objects of that kind.
                return None
            raise
