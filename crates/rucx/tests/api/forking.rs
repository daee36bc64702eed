//! Forked processes: that they can use the library, and who may then reach whose memory.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs, thread};

use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::rig::*;

fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only the library, which allows that, and ends without returning to the test harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        Pid::from_raw(child).unwrap()
    }
}

fn succeeds(child: Pid) -> bool {
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
}

/// The whole life of two contexts, one of which looks the other's name up.
fn use_library() {
    let [a, b] = [(); 2].map(|()| context(&[]).worker().unwrap());
    let listener = b.listen("127.0.0.1:0").unwrap();
    let to_b = a.connect(&*format!("localhost:{}", listener.local_address().port())).unwrap();
    let to_a = listener.accept().wait().unwrap();
    to_b.write("ping").detach().unwrap();
    let mut bytes = [0; 4];
    to_a.read_exact(&mut bytes).wait().unwrap();
    assert_eq!(&bytes, b"ping");
}

#[test]
fn a_child_forked_among_busy_threads_makes_its_own_context() {
    let (_watchdog, over) = (watchdog("forking"), AtomicBool::new(false));
    let failure = thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !over.load(Relaxed) {
                    use_library();
                }
            });
        }
        let failure = (0..100).find(|_| !succeeds(fork(use_library)));
        over.store(true, Relaxed);
        failure
    });
    assert_eq!(failure, None, "this child failed or hung");
}

/// Yama lets a process with `CAP_SYS_PTRACE` through.
fn drop_capabilities() {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
}

fn may_trace(process: i32) -> bool {
    fs::File::open(format!("/proc/{process}/mem")).is_ok()
}

#[test]
#[ignore = "needs scripts/rdma-vm, whose kernel has Yama"]
fn under_yama_the_ranks_of_a_job_reach_each_other_and_an_outsider_reaches_neither() {
    assert!(env::var_os("RDMA_VM").is_some(), "this changes a setting of the whole machine");
    fs::write("/proc/sys/kernel/yama/ptrace_scope", "1").unwrap();
    let [(mut ranks, mut to_outsider), (mut verdict, mut from_outsider), (address, mut from_receiver)] =
        [(); 3].map(|()| io::pipe().unwrap());
    let worker = || context(&[("TLS", "shm")]).worker().unwrap();
    let outsider = fork(|| {
        drop_capabilities();
        let mut ids = [[0; 4]; 2];
        ranks.read_exact(ids.as_flattened_mut()).unwrap();
        from_outsider.write_all(&[ids.map(i32::from_ne_bytes).into_iter().any(may_trace).into()]).unwrap();
    });
    let launcher = fork(|| {
        drop_capabilities();
        let receiver = fork(|| {
            let worker = worker();
            writeln!(from_receiver, "{}", worker.address().unwrap()).unwrap();
            assert!(worker.receive(1, vec![0; LARGE]).wait().unwrap().buffer == pattern(LARGE, 1));
            assert_eq!(worker.counters().fallbacks, 0);
            worker.receive(2, &mut []).wait().unwrap();
        });
        let sender = fork(|| {
            let (worker, address) = (worker(), BufReader::new(address).lines().next().unwrap().unwrap());
            assert!(!may_trace(receiver.as_raw_pid()));
            let endpoint = worker.connect(&*address).unwrap();
            endpoint.send(1, pattern(LARGE, 1)).wait().unwrap();
            assert!(may_trace(receiver.as_raw_pid()));
            let ids = [receiver.as_raw_pid(), std::process::id() as i32];
            to_outsider.write_all(ids.map(i32::to_ne_bytes).as_flattened()).unwrap();
            let mut got_in = [1];
            verdict.read_exact(&mut got_in).unwrap();
            assert_eq!(got_in, [0]);
            endpoint.send(2, b"").wait().unwrap();
        });
        assert!(succeeds(sender) && succeeds(receiver));
    });
    assert!(succeeds(launcher) && succeeds(outsider));
}
