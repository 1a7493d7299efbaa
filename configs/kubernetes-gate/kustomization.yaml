# Installs the node agent so that each pod with a contract waits at a gate. It touches none of the CNI's files.
# The image, settings and contracts are set in ../kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
  - admission.yaml
  - rbac.yaml
  # Where the API server has MutatingAdmissionPolicy, this adds the gate and the CA to each pod with a contract.
  # - mutation.yaml
patches:
  # To move over from the chained plugin, use retire-plugin.yaml here until it has gone from every node.
  - path: no-plugin.yaml
  # Kubernetes 1.34 and 1.35 have MutatingAdmissionPolicy as a beta, if it is turned on.
  # - {path: mutation-beta.yaml, target: {kind: "MutatingAdmissionPolicy(Binding)?"}}
replacements:
  - source: {kind: DaemonSet, name: node-agent, fieldPath: "spec.template.spec.containers.[name=daemon].image"}
    targets:
      - select: {kind: ValidatingAdmissionPolicy, name: ebpf-egress-gate}
        fieldPaths: ["spec.variables.[name=image].expression"]
        options: {delimiter: "'", index: 1}
      - select: {kind: MutatingAdmissionPolicy, name: ebpf-egress-gate}
        fieldPaths: ["spec.variables.[name=image].expression"]
        options: {delimiter: "'", index: 1}
