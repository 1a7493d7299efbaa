# This is the base of ../kubernetes-gate, which is the one to install. By itself it installs the chained CNI plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ebpf-egress
resources:
  - namespace.yaml
  - egressrun.yaml
  - rbac.yaml
  - admission.yaml
  - daemonset.yaml
images:
  - name: ebpf-egress
    newName: localhost/ebpf-egress
    newTag: 0.1.0
configMapGenerator:
  - name: settings # a change rolls the DaemonSet; runs carry on
    files: [node.yaml]
  - name: contracts # a change reaches each node with no restart
    files: [contracts/report-writer.yaml]
    options: {disableNameSuffixHash: true}
