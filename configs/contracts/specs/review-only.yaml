# yaml-language-server: $schema=../../schema/contract.schema.json
# The coding agent, for a task that only reads code.
version: 1
contract: ../coding-agent.yaml
identity: user:alice
reach:
  model-api: [authenticated-write]
  source-control: [read-only-fetch]
budget: {destinations: 3, bytes_out: 1MiB, window: 15m}
