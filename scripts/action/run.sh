#!/usr/bin/env bash
# Run EGRESS_COMMAND under EGRESS_CONTRACT, write the job summary, and exit as `run` did.
set -euo pipefail
program=$(command -v ebpf-egress)
as_root=$(dirname "$0")/../as-root.sh
credentials=${EGRESS_CREDENTIALS-} command=$EGRESS_COMMAND
summary=$GITHUB_STEP_SUMMARY output=$GITHUB_OUTPUT
# With the runner's files or tokens, the command could have a later step or GitHub itself send for it.
unset EGRESS_CREDENTIALS EGRESS_COMMAND GITHUB_ENV GITHUB_OUTPUT GITHUB_PATH GITHUB_STATE GITHUB_STEP_SUMMARY
unset ACTIONS_ID_TOKEN_REQUEST_TOKEN ACTIONS_RUNTIME_TOKEN

egress() { "$as_root" env "PATH=$PATH" "$program" "$@"; }

flags=()
add_switch() {
    case ${2,,} in
    true) flags+=("--$1") ;;
    false | "") ;;
    *) echo "The input $1 must be true or false." >&2 && exit 125 ;;
    esac
}
add_switch fail-on-deny "${EGRESS_FAIL_ON_DENY-}"
add_switch observe "${EGRESS_OBSERVE-}"

number=0
while IFS= read -r line; do
    line=${line%$'\r'} number=$((number + 1))
    if [[ $line =~ ^[[:space:]]*([A-Za-z0-9._-]+)[[:space:]]*=[[:space:]]*(.+)$ ]]; then
        printf %s "${BASH_REMATCH[2]}" | egress credential set "${BASH_REMATCH[1]}"
    elif [[ $line =~ [^[:space:]] ]]; then
        echo "Line $number of the input credentials is not NAME=VALUE; is its secret set?" >&2
        exit 125
    fi
done <<<"$credentials"

id=ci-$(od -An -N8 -tx1 /dev/urandom | tr -d ' ')
status=0
egress run --id "$id" --contract "$EGRESS_CONTRACT" "${flags[@]}" -- bash -eo pipefail -c "$command" || status=$?
if found=$(egress status "$id" --json 2>/dev/null); then
    state=$(python3 -I -c 'import json, sys; print(json.load(sys.stdin)["runs"][0]["state"])' <<<"$found")
    printf 'run-id=%s\nstate=%s\n' "$id" "$state" >>"$output"
    egress report "$id" --format markdown >>"$summary"
fi
exit "$status"
