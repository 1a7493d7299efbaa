# yaml-language-server: $schema=../schema/contract.schema.json
# Looks up records by id and queries a search index. It never sees the records token.
version: 1
agent: retrieval-agent
budget:
  destinations: 5
  bytes_out: 256KiB
  window: 30m
  credentials: [model-key, records-token]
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
    methods: [GET, HEAD]
    payload_class: identifier-only
    credential: records-token
    budget: {bytes_out: 64KiB}
    purpose: fetch reference data for citation
    justification: ticket OPS-4821
  - id: search
    destination: https://search.corp.test/indexes/*/query
    class: internal-service
    methods: [POST]
    payload_class: small-query
    networks: [10.20.0.0/16]
    purpose: query the document index
    justification: ticket OPS-4822
payload_classes:
  small-query:
    max_bytes: 4KiB
    content_types: [application/json]
    json_schema:
      type: object
      properties:
        query: {type: string, maxLength: 500}
        limit: {type: integer}
      required: [query]
      additionalProperties: false
    forbid: [secrets]
