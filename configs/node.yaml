# Node settings: /etc/ebpf-egress/node.yaml. Every key is optional; docs/node.md lists them all.
version: 1
state_dir: /var/lib/ebpf-egress
contracts_dir: /etc/ebpf-egress/contracts
credentials_dir: /etc/ebpf-egress/credentials
require: [justification, identity]
notify:
  - webhook: https://pager.example.test/hook
metrics: 127.0.0.1:9464
retention: 400d
