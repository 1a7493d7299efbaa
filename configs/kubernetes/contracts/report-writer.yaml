version: 1
agent: report-writer
budget: {destinations: 5, bytes_out: 1MiB, window: 30m}
rules:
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
