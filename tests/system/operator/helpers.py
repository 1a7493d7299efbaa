"""These are the contract and the small helpers that the operator's tests share."""

import json

AUTHORITY = "--by", "dana", "--ticket", "OPS-7"
CONTRACT = """
    version: 1
    agent: intake
    budget: {bytes_out: 100000}
    rules:
      - {id: db, destination: "tcp://db.test:5432", class: internal-service}
      - {id: stats, destination: "udp://stats.test:8125", class: internal-service}
      - {id: mirror, destination: mirror.test, class: public-web}
      - id: records
        destination: https://api.test/
        class: third-party-api
        methods: [GET, POST]
        justification: OPS-1
    deny: [banned.test]
"""


def egress_json(lab, *words):
    return json.loads(lab.egress(*words, "--json", check=True).stdout)


def payloads(webhook, **fields):
    """Return the JSON bodies that a webhook has received and that have these fields."""
    bodies = [json.loads(request.body) for request in webhook.requests if request.body]
    return [body for body in bodies if fields.items() <= body.items()]
