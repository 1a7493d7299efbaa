apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    ebpf-egress/require-contract: "true"
  annotations:
    ebpf-egress/contracts: report-writer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: report
  namespace: agents
spec:
  template:
    metadata:
      annotations:
        ebpf-egress/contract: report-writer
        ebpf-egress/max-bytes: 128KiB
    spec:
      restartPolicy: Never
      containers:
        - name: agent
          image: localhost/report-writer:1
          env: # mutation or `ebpf-egress kubernetes patch` adds these three, beside the gate, if they are left out
            - {name: SSL_CERT_FILE, value: /run/ebpf-egress/bundle.pem}
          volumeMounts:
            - {name: ebpf-egress, mountPath: /run/ebpf-egress, readOnly: true}
      volumes:
        - {name: ebpf-egress, emptyDir: {}} # the node agent puts its CA here before any container starts
