{{- $cni := .Values.cni }}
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
      annotations:
        kubectl.kubernetes.io/default-container: daemon
        checksum/settings: {{ include "ebpf-egress.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: node-agent
      priorityClassName: {{ toJson .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: daemon
          image: {{ include "ebpf-egress.image" . | quote }}
          args: [daemon, --kubernetes]
          env: &env
            - {name: EBPF_EGRESS_CONFIG, value: /etc/ebpf-egress/settings/node.yaml}
            - {name: EBPF_EGRESS_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          {{- with .Values.settings.metrics }}
          ports: [{name: metrics, containerPort: {{ splitList ":" (toString .) | last | int }}}]
          {{- end }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {{ toJson .Values.daemon.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/ebpf-egress/settings}
            - {name: credentials, mountPath: /etc/ebpf-egress/credentials}
            - {name: state, mountPath: /var/lib/ebpf-egress, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: scratch, mountPath: /tmp}
            {{- range .Values.daemon.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        - name: kubernetes
          image: {{ include "ebpf-egress.image" . | quote }}
          args:
            - kubernetes
            - agent
            - --pod-uid=$(POD_UID)
            {{- if ne $cni.plugin "install" }}
            - --cni-plugin={{ $cni.plugin }}
            {{- end }}
            {{- if ne $cni.ciliumNamespace "kube-system" }}
            - {{ printf "--cilium-namespace=%s" $cni.ciliumNamespace | toJson }}
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env: *env
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources: {{ toJson .Values.agent.resources }}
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
            {{- if ne $cni.plugin "none" }}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-chained, mountPath: /etc/cni/chained.d}
            {{- end }}
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: HostToContainer}
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: contracts, configMap: {name: contracts}}
        - name: credentials
          secret:
            secretName: {{ toJson .Values.credentials.secretName }}
            optional: true
            defaultMode: 256
            {{- with .Values.credentials.items }}
            items: {{ toJson . }}
            {{- end }}
        - {name: scratch, emptyDir: {}}
        - {name: state, hostPath: {path: {{ toJson .Values.stateDir }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pods, hostPath: {path: {{ printf "%s/pods" (trimSuffix "/" .Values.kubeletDir) | toJson }}}}
        {{- if ne $cni.plugin "none" }}
        - {name: cni-bin, hostPath: {path: {{ toJson $cni.binDir }}, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ toJson $cni.confDir }}, type: DirectoryOrCreate}}
        - {name: cni-chained, hostPath: {path: {{ $cni.chainedDir | default $cni.confDir | toJson }}, type: DirectoryOrCreate}}
        {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
