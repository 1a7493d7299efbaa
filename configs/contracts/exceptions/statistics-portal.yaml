# yaml-language-server: $schema=../../schema/contract.schema.json
# Give it beside the agent's contract: -c retrieval-agent.yaml -c exceptions/statistics-portal.yaml
requesting_agent: retrieval-agent
destination: https://statistics.example.test/datasets/
class: public-web
methods: [GET]
payload_class: identifier-only
purpose: quarterly figures for the annual report
requested_by: reporting-team
justification: ticket OPS-4907
expires_at: 2030-01-01T00:00:00Z
