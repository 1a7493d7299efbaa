"""Refuses a pod where the CNI's own BPF programs would go round our hook, and names the setting to change.

A link shows none of this, so it is read from the CNI's configuration in the cluster. Nothing here does I/O.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes.api import Json
from ebpf_egress.model.replies import NetworkReply
from ebpf_egress.policy.rules import Rule

_FRAME_CAPABILITIES = {"ALL", "NET_RAW", "NET_ADMIN"}
# Cilium takes these for true when its ConfigMap leaves them out.
_ON_BY_DEFAULT = ("enable-ipv4", "enable-ipv6", "enable-ipv4-masquerade", "enable-ipv6-masquerade")


@dataclass(frozen=True)
class Datapath:
    cilium: Mapping[str, str] | None = None  # This is the ConfigMap cilium-config.
    calico_bpf: bool = False

    def check_node(self) -> None:
        """Refuse the modes in which no pod can be enforced."""
        if self.calico_bpf:
            raise CannotEnforce(
                "Calico's eBPF dataplane hands packets to a pod without passing its veth; "
                "set linuxDataplane to Iptables or Nftables (bpfEnabled: false in the FelixConfiguration)"
            )
        if self.cilium is None:
            return
        if self.cilium.get("datapath-mode", "").strip().startswith("netkit"):
            raise CannotEnforce("Cilium gives pods netkit devices, not veths; set bpf.datapathMode=veth")
        if self._has_bpf_host_routing():
            raise CannotEnforce(
                "Cilium's BPF host routing hands packets to a pod without passing its veth; "
                "set bpf.hostLegacyRouting=true"
            )

    def check_pod(self, network: NetworkReply, rules: Iterable[Rule]) -> None:
        self.check_node()
        if self.cilium is None:
            if any(link.startswith("lxc") for link in network["links"]):
                raise CannotEnforce(
                    "Cilium made this pod's link, but its ConfigMap cilium-config was not found; "
                    "give the node agent --cilium-namespace"
                )
            return
        endpoint_routes = self._is_on("enable-endpoint-routes")
        if not network["tcx"] and not endpoint_routes:
            raise CannotEnforce(
                "Cilium deletes other programs' egress filters from a pod's link; "
                "use Linux 6.6 or later, or set endpointRoutes.enabled=true"
            )
        in_socket = self._replaces_kube_proxy() or self._is_on("bpf-lb-sock")
        for rule in rules:
            schemes = {to.scheme for to in rule.destinations if ".svc." in to.host}
            if schemes and in_socket and not self._is_on("bpf-lb-sock-hostns-only"):
                raise CannotEnforce(
                    f"{rule.label} names a service, and Cilium replaces its address before we see it; "
                    "set socketLB.hostNamespaceOnly=true"
                )
            if schemes & {"tcp", "udp"} and endpoint_routes:
                raise CannotEnforce(
                    f"{rule.label} names a service, and Cilium restores its address in replies only after we "
                    "see them; set endpointRoutes.enabled=false, or make it an http:// or https:// rule"
                )

    def _has_bpf_host_routing(self) -> bool:
        """It is on unless it is turned off, or something else needs the node's netfilter."""
        masquerades = any(
            self._is_on(f"enable-{family}") and self._is_on(f"enable-{family}-masquerade")
            for family in ("ipv4", "ipv6")
        )
        needs_netfilter = masquerades and not self._is_on("enable-bpf-masquerade")
        return self._replaces_kube_proxy() and not (
            needs_netfilter or self._is_on("enable-host-legacy-routing")
        )

    def _replaces_kube_proxy(self) -> bool:
        return self._is_on("kube-proxy-replacement")

    def _is_on(self, key: str) -> bool:
        value = (self.cilium or {}).get(key, str(key in _ON_BY_DEFAULT))
        return value.strip().lower() in ("true", "t", "1", "strict")


def check_switch(network: NetworkReply, spec: Json) -> None:
    """A switch delivers by MAC, so a pod that writes its own frames could send one to a neighbour."""
    for container in (*spec.get("initContainers", []), *spec["containers"]):
        context = container.get("securityContext", {})
        added, dropped = (
            {name.upper().removeprefix("CAP_") for name in context.get("capabilities", {}).get(change, [])}
            for change in ("add", "drop")
        )
        if context.get("privileged") or added & _FRAME_CAPABILITIES or not dropped & {"ALL", "NET_RAW"}:
            raise CannotEnforce(
                f"the pod's link is a port of {network['switch']}, which the node does not route for; "
                f'drop NET_RAW in securityContext.capabilities of container "{container["name"]}", '
                "and do not add NET_ADMIN or make it privileged"
            )
