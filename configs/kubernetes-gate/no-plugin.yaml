apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-agent, namespace: ebpf-egress}
spec:
  template:
    spec:
      containers:
        - name: daemon
        - name: kubernetes
          args: [kubernetes, agent, --pod-uid=$(POD_UID), --cni-plugin=none]
          volumeMounts:
            - {mountPath: /opt/cni/bin, $patch: delete}
            - {mountPath: /etc/cni/net.d, $patch: delete}
            - {mountPath: /etc/cni/chained.d, $patch: delete}
      volumes:
        - {name: cni-bin, $patch: delete}
        - {name: cni-conf, $patch: delete}
        - {name: cni-chained, $patch: delete}
