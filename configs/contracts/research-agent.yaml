# yaml-language-server: $schema=../schema/contract.schema.json
# Reads the public web: no bodies, credentials or downloads. `validate` warns that the rule is very broad.
# URLs can still carry data out, so the budget is what bounds a leak.
version: 1
agent: research-agent
budget:
  destinations: 40
  bytes_out: 512KiB
  window: 20m
  names: 200
rules:
  - id: web
    destination: https://**
    class: public-web
    capabilities: [read-only-fetch]
    payload_class: identifier-only
    cookies: strip
    purpose: read public pages
    justification: ticket OPS-5230
deny:
  - id: government
    class: government-portal
    hosts: [gov.test, "**.gov.test"]
  - id: drop-boxes
    class: file-sharing
    hosts: [paste.test, "**.paste.test"]
