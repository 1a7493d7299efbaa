- id: ebpf-egress-validate
  name: Validate egress contracts
  description: Checks contracts, exceptions and run specs. Pass --strict in `args` to fail on warnings.
  entry: ebpf-egress validate
  language: python
  files: '(^|/)(contracts/([^/]+|(exceptions|specs)/[^/]+)|([^/]*[.-])?contract)\.ya?ml$'
  require_serial: true
