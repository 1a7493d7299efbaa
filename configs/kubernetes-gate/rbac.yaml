# The node agent checks that admission requires the gate, and that the CNI is in a mode which it can enforce.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-egress-gate
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [ebpf-egress-gate]
    verbs: [get]
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [get]}
  - {apiGroups: [crd.projectcalico.org], resources: [felixconfigurations], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-egress-gate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebpf-egress-gate}
subjects:
  - {kind: ServiceAccount, name: node-agent, namespace: ebpf-egress}
