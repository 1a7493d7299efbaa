# Gives each pod with a contract the gate and the CA, as `ebpf-egress kubernetes patch` does.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: ebpf-egress-gate
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: has-contract
      expression: "object.metadata.?annotations[?'ebpf-egress/contract'].hasValue()"
  reinvocationPolicy: IfNeeded # A mesh's webhook runs later, and puts its own init container first.
  variables:
    - name: image
      expression: "'ebpf-egress'"
    - name: resources
      expression: "{'cpu': '100m', 'memory': '32Mi'}"
    - name: names
      expression: |-
        ['SSL_CERT_FILE', 'CURL_CA_BUNDLE', 'REQUESTS_CA_BUNDLE', 'PIP_CERT', 'GIT_SSL_CAINFO',
        'NODE_EXTRA_CA_CERTS', 'NPM_CONFIG_CAFILE', 'AWS_CA_BUNDLE', 'CARGO_HTTP_CAINFO', 'DENO_CERT',
        'GRPC_DEFAULT_SSL_ROOTS_FILE_PATH', 'HTTPLIB2_CA_CERTS', 'NIX_SSL_CERT_FILE', 'EBPF_EGRESS_BROKER']
    - name: values
      expression: "{'EBPF_EGRESS_BROKER': 'http://192.0.0.8'}"
    - name: others
      expression: |-
        (object.spec.?initContainers.orValue([]).transformList(place, container,
          {'path': dyn('/spec/initContainers/' + string(place)), 'container': dyn(container)})
        + object.spec.containers.transformList(place, container,
          {'path': dyn('/spec/containers/' + string(place)), 'container': dyn(container)})
        ).filter(other, other.container.name != 'ebpf-egress-gate')
  mutations:
    # Every other container gets the CA's mount and variables, but keeps those that it has.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.others.map(other, JSONPatch{op: 'add', path: other.path + '/volumeMounts',
            value: other.container.?volumeMounts.orValue([])
            + (other.container.?volumeMounts.orValue([]).exists(mount, mount.mountPath == '/run/ebpf-egress') ? []
            : [{'name': dyn('ebpf-egress'), 'mountPath': dyn('/run/ebpf-egress'), 'readOnly': dyn(true)}])})
          + variables.others.map(other, JSONPatch{op: 'add', path: other.path + '/env',
            value: other.container.?env.orValue([])
            + variables.names.filter(name, !other.container.?env.orValue([]).exists(own, own.name == name))
            .map(name, {'name': name, 'value': variables.values[?name].orValue('/run/ebpf-egress/bundle.pem')})})
    # The gate is added, or moved to the front if the pod brought its own.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          + (object.spec.?initContainers.orValue([]).exists(init, init.name == 'ebpf-egress-gate')
          ? [JSONPatch{op: 'move', path: '/spec/initContainers/0', from: '/spec/initContainers/'
            + string(object.spec.initContainers.map(init, string(init.name)).indexOf('ebpf-egress-gate'))}]
          : [JSONPatch{op: 'add', path: '/spec/initContainers/0', value: {
            'name': dyn('ebpf-egress-gate'),
            'image': dyn(variables.image),
            'imagePullPolicy': dyn('IfNotPresent'),
            'command': dyn(['/opt/ebpf-egress/bin/ebpf-egress-gate']),
            'workingDir': dyn('/run/ebpf-egress-gate'),
            'env': dyn([
              {'name': dyn('POD_NAMESPACE'), 'valueFrom': dyn({'fieldRef': {'fieldPath': 'metadata.namespace'}})},
              {'name': dyn('POD_NAME'), 'valueFrom': dyn({'fieldRef': {'fieldPath': 'metadata.name'}})}]),
            'resources': dyn({'requests': variables.resources, 'limits': variables.resources}),
            'securityContext': dyn({
              'runAsNonRoot': dyn(true), 'runAsUser': dyn(65534), 'allowPrivilegeEscalation': dyn(false),
              'capabilities': dyn({'drop': ['ALL']}), 'readOnlyRootFilesystem': dyn(true),
              'seccompProfile': dyn({'type': 'RuntimeDefault'})}),
            'terminationMessagePolicy': dyn('FallbackToLogsOnError'),
            'volumeMounts': dyn([{'name': 'ebpf-egress-gate', 'mountPath': '/run/ebpf-egress-gate'}])}}])
    # The volumes are added, unless the pod has them.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + ['ebpf-egress-gate', 'ebpf-egress']
          .filter(name, !object.spec.?volumes.orValue([]).exists(volume, volume.name == name))
          .map(name, JSONPatch{op: 'add', path: '/spec/volumes/-', value: {'name': dyn(name), 'emptyDir': dyn({})}})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-gate
spec: {policyName: ebpf-egress-gate}
