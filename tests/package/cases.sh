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

# run_stages [FILTER...]: the same for the functions named stage_*. Each runs as process 1 of namespaces of its
# own, so that whatever it starts ends with it. The suite must call play_stage_if_asked "$@" first.
run_stages() {
    local stage isolate='timeout --signal KILL 100 unshare --net --mount --pid --fork --kill-child --mount-proc'
    ((EUID == 0)) || isolate+=' --user --map-root-user'
    for stage in $(compgen -A function stage_); do
        eval "case_${stage#stage_}() { $isolate \"\$0\" --stage $stage; }"
    done
    run_cases "$@"
}

play_stage_if_asked() {
    [[ ${1-} == --stage ]] || return 0
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /run
    ip link set lo up
    exec {BASH_XTRACEFD}>&2
    set -x
    "$2"
    exit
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

# works SUBJECT: the pattern of a path that the doctor has measured. On a busy machine it comes with a warning.
works() { echo "^(ok|warning) +$1.*B/s"; }

# offline COMMAND...: runs it on a host whose only interface is loopback.
offline() {
    timeout 100 unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

# needs_at_most_glibc_2_28 BINARY...: a function that the linker did not find there has no version, and must be Python's.
needs_at_most_glibc_2_28() {
    [[ $({ echo GLIBC_2.28 && readelf --version-info "$@" | grep -o 'GLIBC_[0-9.]\+'; } | sort -V | tail -n 1) == GLIBC_2.28 ]] &&
        readelf --wide --dyn-syms "$@" | awk '$5 == "GLOBAL" && $7 == "UND" && $8 !~ /@|^_?Py/ { print; exit 1 }'
}
