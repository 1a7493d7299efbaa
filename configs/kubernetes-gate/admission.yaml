# A pod with a contract must start with the gate, and nothing of the pod's may run before it, in it or in its place.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-gate
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: opts-in # by any key of ours, so that a misspelt one is refused and does not leave the pod open
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key,
        key.lowerAscii().replace('_', '-').startsWith('ebpf-egress/'))
  variables:
    - name: image
      expression: "'ebpf-egress'"
    - name: repository # any release's gate will do, so an upgrade does not refuse patched manifests
      expression: "variables.image.find('^([^/]*/)*[^:@]*')"
    - name: inits
      expression: "object.spec.?initContainers.orValue([])"
    - name: lacking
      expression: "variables.inits.size() == 0 || variables.inits[0].name != 'ebpf-egress-gate'"
    - name: gate
      expression: "dyn(variables.inits[0])"
    - name: volumes
      expression: "object.spec.?volumes.orValue([])"
  validations:
    - expression: "'ebpf-egress/contract' in object.metadata.annotations"
      message: the annotations under ebpf-egress/ narrow a contract; name one with ebpf-egress/contract
    - expression: "!variables.lacking"
      messageExpression: >-
        'the first init container of a pod with a contract must be ebpf-egress-gate; add it with: '
        + 'ebpf-egress kubernetes patch --image ' + variables.image + ' FILE'
    - expression: >-
        variables.lacking || variables.gate.image.startsWith(variables.repository)
        && variables.gate.image.substring(variables.repository.size()).matches('^(:[^/@]+)?(@[^/]+)?$')
      messageExpression: "'the image of ebpf-egress-gate must be from ' + variables.repository"
    # Other admission controllers add variables to every container. The gate is static, so they cannot change it.
    - expression: >-
        variables.lacking || variables.gate.all(field, field in [
        'name', 'image', 'imagePullPolicy', 'command', 'workingDir', 'env', 'envFrom', 'resources', 'resizePolicy',
        'securityContext', 'volumeMounts', 'terminationMessagePath', 'terminationMessagePolicy'])
        && variables.gate.?command.orValue([]) == ['/opt/ebpf-egress/bin/ebpf-egress-gate']
        && variables.gate.?workingDir.orValue('') == '/run/ebpf-egress-gate'
        && variables.gate.terminationMessagePath == '/dev/termination-log'
      message: ebpf-egress-gate cannot have args or a restartPolicy, or another command, workingDir or termination path
    # They also mount tokens. Only the kubelet writes a projected volume, so no link in one leads to the program.
    - expression: >-
        variables.lacking || variables.gate.?volumeMounts.orValue([]).all(mount,
        mount.mountPath == '/run/' + mount.name && mount.name in ['ebpf-egress-gate', 'ebpf-egress']
        && !has(mount.subPath) && !has(mount.subPathExpr)
        || mount.mountPath.matches('^/var/run/secrets(/[A-Za-z0-9][A-Za-z0-9_.-]*)+/?$')
        && variables.volumes.exists(volume, volume.name == mount.name && has(volume.projected)))
      message: ebpf-egress-gate may mount only its own volume, and projected volumes under /var/run/secrets
    - expression: >-
        variables.lacking
        || variables.volumes.exists(volume, volume.name == 'ebpf-egress-gate' && has(volume.emptyDir))
        && variables.gate.?volumeMounts.orValue([]).exists(mount, mount.name == 'ebpf-egress-gate')
        && (variables.inits + object.spec.containers).all(container, container.name == 'ebpf-egress-gate'
        || container.?volumeMounts.orValue([]).all(mount, mount.name != 'ebpf-egress-gate'))
      message: the volume ebpf-egress-gate must be an emptyDir that the gate mounts, and no other container does
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-gate-updates
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/ephemeralcontainers]}
  matchConditions:
    - name: has-gate
      expression: "oldObject.spec.?initContainers.orValue([]).exists(init, init.name == 'ebpf-egress-gate')"
  validations:
    - expression: "object.spec.initContainers[0].image == oldObject.spec.initContainers[0].image"
      message: the image of ebpf-egress-gate is fixed when its pod is created
    - expression: "!has(object.spec.ephemeralContainers)"
      message: an ephemeral container does not wait for the gate; debug a copy, with kubectl debug --copy-to
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebpf-egress-gate-exec
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
  validations:
    - expression: "dyn(object).?container.orValue('') != 'ebpf-egress-gate'"
      message: a command in ebpf-egress-gate would run before its pod is enforced; use kubectl logs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-gate
spec: {policyName: ebpf-egress-gate, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-gate-updates
spec: {policyName: ebpf-egress-gate-updates, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-gate-exec
spec: {policyName: ebpf-egress-gate-exec, validationActions: [Deny]}
