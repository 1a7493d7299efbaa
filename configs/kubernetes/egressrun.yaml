apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressruns.ebpf-egress.internal
spec:
  group: ebpf-egress.internal
  scope: Namespaced
  names: {kind: EgressRun, plural: egressruns, singular: egressrun}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      selectableFields:
        - jsonPath: .spec.budget
        - jsonPath: .spec.contract
        - jsonPath: .spec.node
        - jsonPath: .spec.parent
        - jsonPath: .spec.pod.name
        - jsonPath: .spec.task
        - jsonPath: .status.state
      additionalPrinterColumns:
        - {name: Contract, type: string, jsonPath: .spec.contract}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Bytes out, type: string, jsonPath: .status.budget.bytesOut.display}
        - {name: Destinations, type: string, jsonPath: .status.budget.destinations.display}
        - {name: Denials, type: integer, jsonPath: .status.denials}
        - {name: Held, type: string, jsonPath: '.status.pending[0].request', priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Reason, type: string, jsonPath: .status.reason, priority: 1}
        - {name: Pod, type: string, jsonPath: .spec.pod.name, priority: 1}
        - {name: Node, type: string, jsonPath: .spec.node, priority: 1}
        - {name: Parent, type: string, jsonPath: .spec.parent, priority: 1}
      schema:
        openAPIV3Schema:
          description: One pod's run under an egress contract. Its name is the run's id.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: >-
                !has(self.spec.reauthorize) || has(self.status) && has(self.status.state)
                && self.status.state != 'active' && (self.status.state != 'completed' || has(self.spec.budget))
              message: only a run that is budget_exhausted, expired or revoked can be reauthorized
          properties:
            spec:
              type: object
              required: [node, pod, contract]
              x-kubernetes-validations:
                - rule: >-
                    self.node == oldSelf.node && self.pod == oldSelf.pod && self.contract == oldSelf.contract
                    && (has(self.task) ? has(oldSelf.task) && self.task == oldSelf.task : !has(oldSelf.task))
                    && (has(self.parent) ? has(oldSelf.parent) && self.parent == oldSelf.parent : !has(oldSelf.parent))
                    && (has(self.budget) ? has(oldSelf.budget) && self.budget == oldSelf.budget : !has(oldSelf.budget))
                  message: only spec.reauthorize and spec.decisions can be changed
              properties:
                node: {type: string, maxLength: 253}
                pod:
                  type: object
                  required: [name, uid]
                  properties:
                    name: {type: string, maxLength: 253}
                    uid: {type: string, maxLength: 64}
                contract: {type: string, maxLength: 253}
                task:
                  description: Once a run is exhausted, others with its contract and task wait for a person.
                  type: string
                  maxLength: 400
                budget:
                  description: Runs that have the same value draw on one task's budget.
                  type: string
                  maxLength: 64
                parent:
                  description: The run whose reauthorization opened this one.
                  type: string
                  maxLength: 253
                reauthorize:
                  description: A person's leave for one new run after this one. Its limits may exceed the contract's.
                  type: object
                  required: [by, ticket]
                  properties:
                    by: {type: string, minLength: 1, maxLength: 200}
                    ticket: {type: string, pattern: '\S', maxLength: 200}
                    maxBytes: {x-kubernetes-int-or-string: true}
                    maxDestinations: {x-kubernetes-int-or-string: true}
                    maxNames: {x-kubernetes-int-or-string: true}
                    window: {x-kubernetes-int-or-string: true}
                    discard: {type: boolean, description: Reset what a frozen pod was sending.}
                decisions:
                  description: People's decisions on held denials, by the ids in status.pending.
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    required: [decision, by]
                    properties:
                      decision: {type: string, enum: [approve, reject]}
                      by: {type: string, minLength: 1, maxLength: 200}
                      ticket: {type: string, pattern: '\S', maxLength: 200}
                      once: {type: boolean}
                      for: {type: string, maxLength: 40}
            status:
              type: object
              properties:
                state: {type: string, enum: [active, completed, budget_exhausted, expired, revoked]}
                reason: {type: string}
                agent: {type: string}
                identity: {type: string}
                denials: {type: integer}
                task: {type: string, description: What its task had used when it ended. The next run starts from this.}
                pending:
                  description: These denials are held until a person decides on them in spec.decisions.
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: string}
                      request: {type: string}
                      rule: {type: string}
                      expiresAt: {type: string}
                decided:
                  description: These entries of spec.decisions have been carried out.
                  type: object
                  additionalProperties: {type: string}
                updatedAt: {type: string, format: date-time}
                budget:
                  type: object
                  properties:
                    bytesOut: &dimension
                      type: object
                      properties:
                        used: {type: integer}
                        limit: {type: integer, description: Absent when unlimited.}
                        display: {type: string}
                    destinations: *dimension
                    names: *dimension
                    window: *dimension
