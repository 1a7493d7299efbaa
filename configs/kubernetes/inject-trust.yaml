# Optional, for the chained plugin: gives every pod with a contract the CA volume and variables.
# Kubernetes 1.34 and 1.35 have this kind as a beta that is off by default. From 1.36, change both v1beta1 to v1.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: ebpf-egress-trust
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: has-contract
      expression: "object.metadata.?annotations[?'ebpf-egress/contract'].hasValue()"
    - name: lacks-volume
      expression: "!object.spec.?volumes.orValue([]).exists(volume, volume.name == 'ebpf-egress')"
  reinvocationPolicy: Never
  variables:
    - name: names
      expression: >-
        ['SSL_CERT_FILE', 'CURL_CA_BUNDLE', 'REQUESTS_CA_BUNDLE', 'PIP_CERT', 'GIT_SSL_CAINFO',
        'NODE_EXTRA_CA_CERTS', 'NPM_CONFIG_CAFILE', 'AWS_CA_BUNDLE', 'CARGO_HTTP_CAINFO', 'DENO_CERT',
        'GRPC_DEFAULT_SSL_ROOTS_FILE_PATH', 'HTTPLIB2_CA_CERTS', 'NIX_SSL_CERT_FILE']
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{
            volumes: [Object.spec.volumes{name: 'ebpf-egress', emptyDir: Object.spec.volumes.emptyDir{}}],
            containers: object.spec.containers.map(container, Object.spec.containers{
              name: container.name,
              volumeMounts: [Object.spec.containers.volumeMounts{
                name: 'ebpf-egress', mountPath: '/run/ebpf-egress', readOnly: true}],
              env: variables.names.filter(name, !container.?env.orValue([]).exists(own, own.name == name))
                .map(name, Object.spec.containers.env{name: name, value: '/run/ebpf-egress/bundle.pem'})
            }),
            initContainers: object.spec.?initContainers.orValue([]).map(container, Object.spec.initContainers{
              name: container.name,
              volumeMounts: [Object.spec.initContainers.volumeMounts{
                name: 'ebpf-egress', mountPath: '/run/ebpf-egress', readOnly: true}],
              env: variables.names.filter(name, !container.?env.orValue([]).exists(own, own.name == name))
                .map(name, Object.spec.initContainers.env{name: name, value: '/run/ebpf-egress/bundle.pem'})
            }),
          }}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: ebpf-egress-trust
spec: {policyName: ebpf-egress-trust}
