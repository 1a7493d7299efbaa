version: 1
agent: report-writer
budget: {destinations: 5, bytes_out: 256KiB, window: 30m, per: task} # for all of a Job's retries
rules:
  - id: model
    destination: https://model.example.test/v1/messages
    class: model-api
    methods: [POST]
    credential: model-key
    budget: {bytes_out: 100MiB, separate: true}  # Prompts do not count against the budget above.
    justification: ticket OPS-4820
  - id: records
    destination: https://api.example.test/v1/records/
    class: third-party-api
    methods: [GET]
  - id: search # a ClusterIP service, by its full name
    destination: tcp://search.tools.svc.cluster.local:9200
    class: internal-service
    networks: [10.96.0.0/12]
inbound:
  - {port: 8080, from: [10.244.0.1/32]} # the address that the kubelet probes from
