# shellcheck shell=bash disable=SC2154
# How each client is built and played. build_CLIENT runs once, and sets `reference` to the installation whose
# libucp the client would use by itself. play_CLIENT CASE... runs on the stage, and prints "ok CASE" for each
# case that passes, in order, until one does not.

# compile PREFIX PROGRAM FOLDER LIBRARY...
compile() {
    [[ -e $build/$2 ]] || "${CC:-cc}" -std=gnu11 -O1 -Wall -Wextra -Wno-unused-parameter -pthread \
        -I"$here/kit" -isystem "$1/include" -o "$build/$2" "$here/$3"/*.c "$here/kit/case.c" \
        -L"$1/lib" -Wl,-rpath,"$1/lib" "${@:4}"
}

allow_tcp() { [[ $setup != shm* ]] || export UCX_TLS=sm,tcp,self; }

# MPI and OpenSHMEM. A set-up's name ends in its number of ranks. Neither MPI may go round the library by
# its own transports, and both must yield when idle, since there may be more ranks than processors.

build_mpich() { reference=$MPICH_PREFIX && compile "$reference" mpich mpi -lmpi; }
build_openmpi() { reference=$OPENMPI_PREFIX && compile "$reference" openmpi mpi -lmpi; }
build_ucc() { build_openmpi; }
build_shmem() { reference=$OPENMPI_PREFIX && compile "$reference" shmem shmem -loshmem -lmpi; }

play_mpich() {
    local ranks=${setup#*-} place=(-launcher fork -hosts 127.0.0.1)
    [[ $setup == hosts* ]] &&
        place=(-launcher ssh -launcher-exec "$kit/ssh" -hosts "a:$((ranks / 2)),b:$((ranks / 2))")
    launch_on a env MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1 \
        "${hydra:-$MPICH_PREFIX/bin/mpiexec}" "${place[@]}" -n "$ranks" "$build/observe" "$build/$client" "$@"
}

open_mpiexec() {
    local ranks=${setup#*-} place=()
    [[ $setup == hosts* ]] &&
        place=(--prtemca plm_ssh_agent "$kit/ssh" --host "a:$((ranks / 2)),b:$((ranks / 2))")
    launch_on a "$OPENMPI_PREFIX/bin/mpiexec" --allow-run-as-root --map-by :oversubscribe --bind-to none \
        --mca btl self --mca mpi_yield_when_idle 1 "${place[@]}" -n "$ranks" "$@"
}

play_openmpi() {
    # Open MPI gives the processes of another job only the network part of an address.
    [[ $1 != spawn/* ]] || allow_tcp
    open_mpiexec --mca coll ^ucc "$build/observe" "$build/openmpi" "$@"
}

play_shmem() { open_mpiexec -x SHMEM_SYMMETRIC_HEAP_SIZE=64M "$build/observe" "$build/shmem" "$@"; }

# Open MPI falls back on its own collectives in silence, so UCC has to say that it ran them.
play_ucc() {
    open_mpiexec --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCC_TLS=ucp,self -x UCC_COLL_TRACE=info \
        "$build/observe" "$build/openmpi" "$@" >"$TMPDIR/ucc" || { cat "$TMPDIR/ucc"; return 1; }
    grep -q 'coll_init.*TL_UCP' "$TMPDIR/ucc" || { echo "error: UCC ran no collective over UCP"; return 1; }
    grep '^ok ' "$TMPDIR/ucc"
}

# Debian's builds, which are older, and LAMMPS on its Open MPI. Their UCX is Debian's too.

use_debians_ucx() {
    reference=$build/debian
    mkdir -p "$reference/lib" && ln -sf "$("${CC:-cc}" -print-file-name=libucp.so.0)" "$reference/lib/libucp.so"
}

build_mpich4() { use_debians_ucx && CC=mpicc.mpich compile "$reference" mpich4 mpi -Wno-stringop-overflow; }
build_openmpi4() { use_debians_ucx && CC=mpicc.openmpi compile "$reference" openmpi4 mpi; }
build_lammps() { use_debians_ucx; }

play_mpich4() { hydra=/usr/bin/mpiexec.mpich play_mpich "$@"; }

open_mpiexec4() {
    local ranks=${setup#*-} place=()
    [[ $setup == hosts* ]] && place=(--mca plm_rsh_agent "$kit/ssh" --host "a:$((ranks / 2)),b:$((ranks / 2))")
    launch_on a /usr/bin/mpiexec.openmpi --allow-run-as-root --oversubscribe --bind-to none \
        --mca btl self --mca mpi_yield_when_idle 1 "${place[@]}" -n "$ranks" "$@"
}

play_openmpi4() { open_mpiexec4 "$build/observe" "$build/openmpi4" "$@"; }

# Every atom must end exactly where it does on UCX.
play_lammps() {
    local lammps=(/usr/bin/lmp -screen none -log none -in "$here/melt.lmp" -var atoms)
    open_mpiexec4 "$build/observe" "${lammps[@]}" "$TMPDIR/found"
    lib='' open_mpiexec4 "${lammps[@]}" "$TMPDIR/expected"
    (($(wc -l <"$TMPDIR/found") > 4000)) && cmp "$TMPDIR"/{found,expected} && echo "ok melt"
}

# Clients that meet through a listener, which takes TCP even when the data then goes by shared memory.

build_flight() {
    reference=$ARROW_PREFIX
    [[ -e $build/flight ]] || "${CXX:-c++}" -std=c++17 -Wall -pthread -isystem "$reference/include" \
        -o "$build/flight" "$here/flight.cc" -L"$reference/lib" -Wl,-rpath,"$reference/lib" \
        -larrow_flight_transport_ucx -larrow_flight -larrow
}

play_flight() {
    allow_tcp
    launch_on a "$build/observe" "$build/flight" serve "$server" 7000 "$TMPDIR/stop" &
    await_listener 7000
    launch_on b "$build/observe" "$build/flight" call "$server" 7000 "$@"
    touch "$TMPDIR/stop"
    wait $!
}

build_dask() { reference=$(echo "$DASK_PREFIX"/lib/python*/site-packages/libucx); }

play_dask() {
    allow_tcp
    launch "$build/observe" "$DASK_PREFIX/bin/python" "$here/dask_cluster.py" "$@"
}

# NIXL's wheel has a UCX of its own, under hashed names.
build_nixl() {
    reference=$build/nixl
    mkdir -p "$reference/lib" && ln -sf "$NIXL_PREFIX"/lib/python3.??/site-packages/nixl_cu12.libs/libucp-* "$reference/lib/libucp.so"
}

play_nixl() {
    # The witness looks for the library by its usual name.
    local ucp=$build/nixl/lib/libucp.so
    [[ $lib ]] || { LD_LIBRARY_PATH=$(dirname "$(realpath "$ucp")") && export LD_LIBRARY_PATH LD_PRELOAD=$ucp; }
    launch "$build/observe" "$NIXL_PREFIX/bin/python" "$here/nixl_cache.py" "$@"
}

build_io_demo() { reference=$OPENMPI_PREFIX; }

declare -A io_demo_options=(
    [tags]='-d 8:64K' [active_messages]='-A -d 8:64K' [client_id]='-A -C 7 -d 8:4K'
    [registered]='-z -d 8:256K' [bulk]='-d 1M:1M -k 1048576'
)

# With -q, both sides check every byte. The server runs until it is interrupted, or the stage ends.
play_io_demo() {
    local name options port=7000
    allow_tcp
    for name; do
        ((++port))
        read -ra options <<<"-q -p $port -w 8 ${io_demo_options[$name]}"
        # shellcheck disable=SC2016
        launch_on a sh -c '"$@" & until [ -e "$0" ]; do sleep 0.05; done; kill -INT $!; wait $!' "$TMPDIR/$name" \
            "$build/observe" "$OPENMPI_PREFIX/bin/io_demo" "${options[@]}" &
        await_listener "$port"
        launch_on b "$build/observe" "$OPENMPI_PREFIX/bin/io_demo" "${options[@]}" -o read,write -i 100 -c 1 "$server" |
            tee "$TMPDIR/report"
        grep -q "Client exit with status 'OK'" "$TMPDIR/report"
        touch "$TMPDIR/$name"
        wait $!
        echo "ok $name"
    done
}

# ucx_perftest: every UCP test that its help lists, as it comes, and then these variations.

build_perftest() { reference=$OPENMPI_PREFIX; }

declare -A perftest_options=(
    [bulk]='-t tag_bw -s 1048576'
    [tag_wildcard]='-t tag_lat -C' [tag_unexpected]='-t tag_bw -U -s 70000'
    [tag_iov]='-t tag_bw -D iov,iov -s 16,48,8192,70000' [tag_sleeping]='-t tag_lat -I -E sleep'
    [tag_error_handling]='-t tag_lat -e' [tag_threads]='-t tag_bw -T 2 -M multi'
    [stream_lent]='-t stream_bw -r recv_data -s 70000' [am_header_and_copy]='-t ucp_am_bw -H 64 -y -s 300000'
    [put_registered]='-t ucp_put_bw -z -s 300000' [get_large]='-t ucp_get -s 300000' [add_32_bits]='-t ucp_fadd -s 4'
)

perftest_cases() {
    "$OPENMPI_PREFIX/bin/ucx_perftest" -h | awk '$2 == "-" && $3 == "UCP" { print $1 }'
    printf '%s\n' "${!perftest_options[@]}" | sort
}

# The tool checks no data. A test passes when its row of results appears. It misreads the line
# after one that ends in a bare flag, so each ends with the number of iterations.
play_perftest() {
    local name perftest=("$build/observe" "$OPENMPI_PREFIX/bin/ucx_perftest" -p 7000 -b "$TMPDIR/batch")
    for name; do echo "$name ${perftest_options[$name]--t $name} -n 20 -w 2"; done >"$TMPDIR/batch"
    launch "${perftest[@]}" >/dev/null &
    await_listener 7000
    launch "${perftest[@]}" -f "$server" | sed -Eu 's/^(\w+) +20 +[0-9].*/ok \1/'
    wait $!
}
