//! Children that are forked while other threads use the library.
#![allow(unsafe_code)]

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::rig::*;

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
    let fork_and_wait = |_| {
        // SAFETY: the child uses only the library, which allows that, and ends without returning to the test harness.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(30);
                libc::_exit(catch_unwind(use_library).is_err().into());
            }
            child
        };
        waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap().1
    };
    let failure = thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !over.load(Relaxed) {
                    use_library();
                }
            });
        }
        let failure = (0..100).map(fork_and_wait).find(|status| status.exit_status() != Some(0));
        over.store(true, Relaxed);
        failure
    });
    assert!(failure.is_none(), "a child ended with {failure:?}");
}
