# shellcheck shell=bash
# Runs a suite's cases: the functions named case_*, each in a subshell that stops at its first failure.

# shellcheck source=scripts/filters.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/filters.sh"

# run_cases [FILTER...]: prints the output of each case that fails, and the totals.
run_cases() {
    local name output passed=0 failed=0
    require_matches "$(compgen -A function case_)" "$@" || return
    set +e
    for name in $(compgen -A function case_ | grep -Ff <(printf '%s\n' "$@")); do
        output=$(exec 2>&1 {BASH_XTRACEFD}>&1; set -ex; "$name")
        # shellcheck disable=SC2181 # within `if`, the subshell would ignore -e
        if (($? == 0)); then
            echo "ok ${name#case_}"
            ((++passed))
        else
            echo "FAIL ${name#case_}"
            tail -n 40 <<<"$output" | sed 's/^/    /'
            ((++failed))
        fi
    done
    echo "$passed passed, $failed failed"
    ((failed == 0 && passed > 0))
}

# finds STATUS COMMAND...: runs it, expecting that exit status, and keeps what it printed in $found.
# shellcheck disable=SC2034
finds() {
    local status=0
    found=$("${@:2}" 2>&1) || status=$?
    ((status == $1))
}

# says TEXT PATTERN...: each pattern matches some line of the text.
says() {
    local pattern
    for pattern in "${@:2}"; do grep -Eq -e "$pattern" <<<"$1" || return; done
}

# offline COMMAND...: runs it on a host whose only interface is loopback.
offline() {
    timeout 100 unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}
