# shellcheck shell=bash
# Makes a filter that selects nothing an error. Rust's test binaries report success after running no test, so a
# renamed module would otherwise drop out of CI unnoticed.

# require_matches NAMES [FILTER...]: there are names, one on each line, and each filter is a part of some name.
require_matches() {
    local filter status=0
    for filter in "${@:2}"; do
        [[ $1 == *"$filter"* ]] || { echo "error: the filter '$filter' matches nothing" >&2 && status=1; }
    done
    [[ $1 ]] || { echo "error: there is nothing to run" >&2 && status=1; }
    return $status
}

# is_selected NAME [FILTER...]: there is no filter, or one is a part of the name. With `--list` it only prints the name.
is_selected() {
    local filter
    [[ ${2-} != --list ]] || { echo "$1" && return 1; }
    for filter in "${@:2}"; do [[ $1 != *"$filter"* ]] || return 0; done
    (($# == 1))
}

# test_binary SOURCE [CARGO_OPTION...]: builds the tests, and prints the path of the binary whose root file is SOURCE.
test_binary() {
    local messages
    messages=$(cargo test --quiet --no-run --message-format json-render-diagnostics "${@:2}") || return
    sed -n "s|.*\"src_path\":\"[^\"]*/$1\".*\"executable\":\"\([^\"]*\)\".*|\1|p" <<<"$messages" | grep . ||
        { echo "error: no test binary is built from $1" >&2 && return 1; }
}

# run_tests BINARY [ARGUMENT...]: runs a Rust test binary, provided that each filter selects a test that will run, and that
# each `--skip` names one that exists. Write other options as `--name=value`. RUNNER may hold a command to run it under.
run_tests() {
    local argument previous='' filters=() skipped=() selected
    [[ -f $1 ]] || { echo "error: '$1' is no test binary" >&2 && return 1; }
    for argument in "${@:2}"; do
        if [[ $previous == --skip ]]; then
            skipped+=("$argument")
        elif [[ $argument != -* ]]; then
            filters+=("$argument")
        fi
        previous=$argument
    done
    selected=$("$@" --list --format=terse) || return
    # The list has the ignored tests too, even when they will not run.
    [[ " $* " == *ignored\ * ]] || selected=$(grep -vxFf <("$@" --list --format=terse --ignored) <<<"$selected" || :)
    require_matches "$selected" "${filters[@]}" || return
    require_matches "$("$1" --list --format=terse)" "${skipped[@]}" || return
    ${RUNNER-} "$@"
}

# sum_totals: copies the output of several suites, but for passing tests' lines, and replaces their totals by one.
sum_totals() {
    awk '/^test result: / { passed += $4; failed += $6; next }
        /^[0-9]+ passed, [0-9]+ failed$/ { passed += $1; failed += $3; next }
        NF && !/ \.\.\. ok$/ { print; fflush() }
        END { print passed + 0, "passed,", failed + 0, "failed"; exit !passed || failed }'
}
