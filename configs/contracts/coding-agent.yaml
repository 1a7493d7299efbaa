# yaml-language-server: $schema=../schema/contract.schema.json
# Installs packages, clones one organisation's repositories and opens pull requests. It cannot push or publish.
version: 1
agent: coding-agent
budget:
  destinations: 16
  bytes_out: 200MiB
  window: 2h
rules:
  - id: model
    destination: model.example.test
    class: model-api
    purpose: the agent's own model
    justification: ticket OPS-5100
    expires_at: 2030-01-01T00:00:00Z
  - id: packages
    destination: [packages.example.test, "*.files.example.test"]
    class: package-registry
    capabilities: [read-only-fetch, file-transfer-inbound]
    purpose: install dependencies
  - id: clone
    destination: https://git.example.test/acme/
    class: source-control
    capabilities: [read-only-fetch]
    credential: {name: git-token, basic_user: x-access-token}
    purpose: clone and fetch
  - id: pull-requests
    destination: https://api.git.example.test/repos/acme/*/pulls
    class: source-control
    methods: [GET, POST]
    payload_class: pull-request
    credential: git-token
    budget: {bytes_out: 256KiB}
    justification: ticket OPS-5101
payload_classes:
  pull-request: {max_bytes: 64KiB, content_types: [application/json], forbid: [secrets]}
