apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-agent
automountServiceAccountToken: false
---
# admission.yaml confines each agent's writes to the runs of its own node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-egress-node-agent
rules:
  - {apiGroups: [ebpf-egress.internal], resources: [egressruns], verbs: [get, list, create, delete]}
  - {apiGroups: [ebpf-egress.internal], resources: [egressruns/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [namespaces, nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-egress-node-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebpf-egress-node-agent}
subjects:
  - {kind: ServiceAccount, name: node-agent}
---
# Bind this to people. It is not part of `edit`: whoever starts pods must not be able to refill their budgets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-egress-operator
rules:
  - {apiGroups: [ebpf-egress.internal], resources: [egressruns], verbs: [get, list, watch, patch, delete]}
