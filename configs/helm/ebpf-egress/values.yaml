image:
  repository: localhost/ebpf-egress # Each pod's gate is from this image too, so every namespace must be able to use it.
  tag: "" # By default, the chart's appVersion. It may end with @sha256:...
  pullSecrets: []

# Each key is a file's name, and pods name a contract by its stem. With --set-file: contracts.report-writer\.yaml=FILE
contracts: {}

# The node's settings, as docs/node.md lists them. With `metrics: ":9464"`, it listens on each node's own addresses.
settings:
  audit_stdout: true

credentials:
  secretName: credentials # Each key of this optional Secret is a credential.
  items: [] # These map its keys to paths, for IDENTITY/NAME credentials.

gate:
  enabled: true # Turn it off only with `cni.plugin: install`.
  mutation: auto # auto, always or never. With auto, the gate and the CA are added if the API server can do that.

cni:
  plugin: none # none, install (the chained plugin) or retire (remove it once no pod needs it)
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  chainedDir: "" # Where the runtime reads its configuration, if that is not confDir.
  ciliumNamespace: kube-system

kubeletDir: /var/lib/kubelet # The kubelet's --root-dir.
stateDir: /var/lib/ebpf-egress # The node's folder for the audit log, the CA and run records.

prometheusOperator:
  enabled: false # This adds a PodMonitor and the example rules. It needs `settings.metrics`.
  labels: {}

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
extraVolumes: []

daemon:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extraVolumeMounts: [] # For example, the program of an `exec` credential source.
agent:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  extraArgs: []
