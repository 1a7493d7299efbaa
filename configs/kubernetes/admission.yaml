# These policies run inside the API server, so they hold while every node agent is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-pods
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: annotations
      expression: "object.metadata.?annotations.orValue({})"
    - name: contract
      expression: "variables.annotations[?'ebpf-egress/contract'].orValue('').trim()"
    - name: identity
      expression: "variables.annotations[?'ebpf-egress/identity'].orValue('').trim()"
    - name: limits
      expression: "namespaceObject.metadata.?annotations.orValue({})"
    - name: contracts
      expression: "variables.limits[?'ebpf-egress/contracts'].orValue('').findAll('[^,[:space:]]+')"
    - name: identities
      expression: "variables.limits[?'ebpf-egress/identities'].orValue('').findAll('[^,[:space:]]+')"
  validations:
    - expression: >-
        variables.contract != ''
        || namespaceObject.metadata.?labels[?'ebpf-egress/require-contract'].orValue('false').lowerAscii() == 'false'
      message: this namespace requires the pod annotation ebpf-egress/contract
    - expression: >-
        variables.contract == '' || variables.contracts.exists(name, name == variables.contract
        || name.endsWith('*') && variables.contract.startsWith(name.substring(0, name.size() - 1)))
      message: the pod's contract is not listed in its namespace's annotation ebpf-egress/contracts
    - expression: >-
        variables.identity == '' || variables.identities.exists(name, name == variables.identity
        || name.endsWith('*') && variables.identity.startsWith(name.substring(0, name.size() - 1)))
      message: the pod's identity is not listed in its namespace's annotation ebpf-egress/identities
    - expression: "variables.contract == '' || !object.spec.?hostNetwork.orValue(false)"
      message: a pod with a contract cannot use hostNetwork, since it would have no interface to enforce on
    - expression: >-
        variables.contract == '' || !variables.annotations.exists(key,
        key in ['k8s.v1.cni.cncf.io/networks', 'v1.multus-cni.io/default-network'])
      message: a pod with a contract cannot ask for other networks, since they would not be enforced
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-pod-updates
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  variables:
    - name: before
      expression: "oldObject.metadata.?annotations.orValue({})"
    - name: after
      expression: "object.metadata.?annotations.orValue({})"
    - name: fixed
      expression: >-
        variables.before.filter(key, key.startsWith('ebpf-egress/'))
        + variables.after.filter(key, key.startsWith('ebpf-egress/') || 'ebpf-egress/contract' in variables.before
        && key in ['k8s.v1.cni.cncf.io/networks', 'v1.multus-cni.io/default-network'])
  validations:
    - expression: "variables.fixed.all(key, variables.before[?key] == variables.after[?key])"
      message: a pod's ebpf-egress annotations, and the networks of a pod that has them, are fixed when it is created
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-runs
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [ebpf-egress.internal]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [egressruns, egressruns/status]
  variables:
    - name: run
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - expression: >-
        request.userInfo.username != 'system:serviceaccount:ebpf-egress:node-agent'
        || variables.run.spec.node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a node agent may write only the runs of its own node
    - expression: >-
        request.operation != 'UPDATE' || !has(object.spec.reauthorize)
        || object.spec.?reauthorize == oldObject.spec.?reauthorize
        || object.spec.reauthorize.by == request.userInfo.username
      messageExpression: "'spec.reauthorize.by must be your own user name, ' + request.userInfo.username"
    - expression: >-
        !has(variables.run.spec.decisions) || request.operation == 'DELETE'
        || request.operation == 'UPDATE' && object.spec.decisions.all(id,
        object.spec.decisions[?id] == oldObject.spec.?decisions[?id]
        || object.spec.decisions[id].by == request.userInfo.username)
      messageExpression: "'a decision is patched in, and its by must be your own user name, ' + request.userInfo.username"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-pods
spec: {policyName: ebpf-egress-pods, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-pod-updates
spec: {policyName: ebpf-egress-pod-updates, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-runs
spec: {policyName: ebpf-egress-runs, validationActions: [Deny]}
