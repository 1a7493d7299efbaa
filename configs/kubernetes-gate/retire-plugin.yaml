# Each node keeps the chained plugin for as long as a pod that has no gate may need it, and then removes it.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-agent, namespace: ebpf-egress}
spec:
  template:
    spec:
      containers:
        - name: daemon
        - name: kubernetes
          args: [kubernetes, agent, --pod-uid=$(POD_UID), --cni-plugin=retire]
