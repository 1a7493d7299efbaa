apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-egress}
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: ebpf-egress}
      annotations: {kubectl.kubernetes.io/default-container: daemon}
    spec:
      serviceAccountName: node-agent
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      hostNetwork: true
      hostPID: true # the daemon finds a pod's network by a process, and checks that no caller is inside a run
      dnsPolicy: ClusterFirstWithHostNet # makes cluster DNS the resolver's upstream
      containers:
        # Enforces, and holds the credentials. It has no token for the API server.
        - name: daemon
          image: ebpf-egress
          args: [daemon, --kubernetes]
          env: &env
            - {name: EBPF_EGRESS_CONFIG, value: /etc/ebpf-egress/settings/node.yaml}
            - name: EBPF_EGRESS_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          securityContext:
            privileged: true # Kubernetes allows Bidirectional mounts to no other container
            readOnlyRootFilesystem: true
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ebpf-egress/settings}
            - {name: credentials, mountPath: /etc/ebpf-egress/credentials}
            # The bpffs mounted here must outlive the container, so that enforcement does.
            - {name: state, mountPath: /var/lib/ebpf-egress, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: scratch, mountPath: /tmp}
        # Talks to pods' gates or the CNI plugin, and to the API server.
        - name: kubernetes
          image: ebpf-egress
          args: [kubernetes, agent, --pod-uid=$(POD_UID)]
          env: *env
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          readinessProbe:
            exec: {command: [ebpf-egress, kubernetes, ready]}
            periodSeconds: 15
            timeoutSeconds: 10
          volumeMounts:
            - {name: settings, mountPath: /etc/ebpf-egress/settings}
            - {name: contracts, mountPath: /etc/ebpf-egress/contracts}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount}
            - {name: state, mountPath: /var/lib/ebpf-egress}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-chained, mountPath: /etc/cni/chained.d}
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: HostToContainer}
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: contracts, configMap: {name: contracts}}
        - {name: credentials, secret: {secretName: credentials, optional: true, defaultMode: 0400}}
        - {name: scratch, emptyDir: {}}
        - {name: state, hostPath: {path: /var/lib/ebpf-egress, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pods, hostPath: {path: /var/lib/kubelet/pods}}
        - {name: cni-bin, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        # Where the runtime reads its network configuration. See "The chained plugin" in docs/kubernetes.md.
        - {name: cni-chained, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
