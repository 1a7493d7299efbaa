name: Run under an egress contract
description: Runs a command that can reach only what a contract allows, and writes what it did to the job summary.
branding: {icon: shield, color: green}
inputs:
  run:
    description: The command, which bash runs as the runner's user
    required: true
  contract:
    description: A contract, or a folder of them
    required: true
  credentials:
    description: Secrets for the contract's rules, as NAME=VALUE on a line each. The command never sees them.
    default: ""
  fail-on-deny:
    description: Fail if anything was denied, even if the command succeeded
    default: "false"
  observe:
    description: Log what would be denied, and let it pass
    default: "false"
outputs:
  run-id:
    description: The run's id
    value: ${{ steps.run.outputs.run-id }}
  state:
    description: How the run ended, such as completed or budget_exhausted
    value: ${{ steps.run.outputs.state }}
runs:
  using: composite
  steps:
    - name: Install ebpf-egress
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action/install.sh"'
    - name: Run the command
      id: run
      shell: bash
      # Inputs reach the script as variables, so none is read as part of it.
      env:
        EGRESS_COMMAND: ${{ inputs.run }}
        EGRESS_CONTRACT: ${{ inputs.contract }}
        EGRESS_CREDENTIALS: ${{ inputs.credentials }}
        EGRESS_FAIL_ON_DENY: ${{ inputs.fail-on-deny }}
        EGRESS_OBSERVE: ${{ inputs.observe }}
      run: '"$GITHUB_ACTION_PATH/scripts/action/run.sh"'
