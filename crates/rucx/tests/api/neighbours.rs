//! Regions and buffers that a neighbour can reach, also while it is stopped.
//!
//! A test that needs a process starts this program again, and holds it at a chosen side of a cross-memory call.
#![expect(unsafe_code, reason = "traces processes, and maps and unmaps memory")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::{env, ptr, slice, thread};

use libc::{SYS_process_vm_readv, SYS_process_vm_writev, c_long, pid_t};
use rucx::{Access, Endpoint, ErrorKind, RemoteKey, Worker};

use crate::rig::*;

const PARENT: &str = "RUCX_TEST_NEIGHBOUR";
const HELLO: u64 = 100;
const GO: u64 = 101;
const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Stop {
    /// A debugger holds the thread before the kernel has seen the call.
    Before,
    After,
    /// `SIGSTOP`, which takes effect when the call is over.
    Signal,
    /// The cgroup freezer that is mounted here: its file, and the values that freeze and thaw.
    Freezer(&'static str, [&'static str; 3]),
}

const FREEZERS: [Stop; 3] = [
    Stop::Freezer("/sys/fs/cgroup", ["cgroup.freeze", "1", "0"]),
    Stop::Freezer("/sys/fs/cgroup/unified", ["cgroup.freeze", "1", "0"]),
    Stop::Freezer("/sys/fs/cgroup/freezer", ["freezer.state", "FROZEN", "THAWED"]),
];

fn skip(what: &str) {
    // Not `eprintln`, which the harness would hide.
    let _ = writeln!(io::stderr(), "SKIPPED {what}");
}

/// The other process, which is killed when this is dropped. Its copies are not made by its first thread.
struct Neighbour {
    child: Child,
    thread: pid_t,
    stop: Stop,
    cgroup: Option<PathBuf>,
}

impl Neighbour {
    fn ptrace(&self, request: u32, data: usize) {
        // SAFETY: none of the requests that are used here takes a pointer.
        let result = unsafe { libc::ptrace(request as _, self.thread, 0_usize, data) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
    }

    fn has_trapped(&self) -> bool {
        // SAFETY: no status is asked for.
        unsafe { libc::waitpid(self.thread, ptr::null_mut(), libc::__WALL | libc::WNOHANG) == self.thread }
    }

    fn shows(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/task/{}/{name}", self.child.id(), self.thread)).unwrap()
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::kill(self.child.id() as pid_t, signal) }, 0);
    }

    /// Holds the thread wherever it is.
    fn seize(&self) {
        self.ptrace(libc::PTRACE_SEIZE as _, 0);
        self.ptrace(libc::PTRACE_INTERRUPT as _, 0);
        until(&[], || self.has_trapped());
    }

    /// Lets the seized thread run until it has passed `passed` of these calls, and stops it at the next.
    fn stop_at(&self, call: c_long, passed: usize, mut meanwhile: impl FnMut()) {
        for _ in 0..2 * passed + if matches!(self.stop, Stop::Before) { 1 } else { 2 } {
            loop {
                self.ptrace(libc::PTRACE_SYSCALL as _, 0);
                until(&[], || self.has_trapped() || (meanwhile(), false).1);
                if self.shows("syscall").starts_with(&format!("{call} ")) {
                    break;
                }
            }
        }
        match self.stop {
            Stop::Before | Stop::After => return,
            Stop::Signal => self.signal(libc::SIGSTOP),
            Stop::Freezer(_, [file, frozen, _]) => {
                fs::write(self.cgroup.as_ref().unwrap().join(file), frozen).unwrap()
            }
        }
        if let Stop::Signal = self.stop {
            // Another thread takes the signal, and then asks this one to stop.
            let status = format!("/proc/{}/status", self.child.id());
            until(&[], || fs::read_to_string(&status).unwrap().contains("(stopped)"));
        }
        if let Stop::Freezer(_, ["freezer.state", ..]) = self.stop {
            // This freezer leaves the thread as it is, and a debugger can no longer move it.
            return;
        }
        self.ptrace(libc::PTRACE_DETACH as _, 0);
    }

    fn resume(&self) {
        match self.stop {
            Stop::Before | Stop::After => self.ptrace(libc::PTRACE_DETACH as _, 0),
            Stop::Signal => self.signal(libc::SIGCONT),
            Stop::Freezer(_, [file, _, thawed]) => {
                fs::write(self.cgroup.as_ref().unwrap().join(file), thawed).unwrap();
                if file == "freezer.state" {
                    self.ptrace(libc::PTRACE_DETACH as _, 0);
                }
            }
        }
    }

    fn succeeds(&mut self, workers: &[&Worker]) -> bool {
        until(workers, || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().success()
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if let (Some(cgroup), Stop::Freezer(_, [file, _, thawed])) = (&self.cgroup, self.stop) {
            let _ = fs::write(cgroup.join(file), thawed);
        }
        // SAFETY: no status is asked for. A thread that is still traced must be reaped before its process.
        unsafe { libc::waitpid(self.thread, ptr::null_mut(), libc::__WALL) };
        let _ = self.child.wait();
        self.cgroup.iter().for_each(|cgroup| fs::remove_dir(cgroup).unwrap());
    }
}

/// The ways of stopping that this machine has, each with the cgroup that it needs.
fn stops() -> impl Iterator<Item = (Stop, Option<PathBuf>)> {
    let name = format!("rucx-test-{}-{}", process::id(), rustix::thread::gettid().as_raw_nonzero());
    let freezers = FREEZERS.into_iter().filter_map(move |stop| {
        let Stop::Freezer(root, [file, ..]) = stop else { return None };
        let cgroup = Path::new(root).join(&name);
        if !Path::new(root).join("cgroup.procs").exists() {
            return None;
        }
        if fs::create_dir(&cgroup).is_ok() && cgroup.join(file).exists() {
            return Some((stop, Some(cgroup)));
        }
        let _ = fs::remove_dir(&cgroup);
        skip(&format!("the freezer in {root}: this user cannot make a cgroup that has one"));
        None
    });
    [Stop::Before, Stop::After, Stop::Signal].into_iter().map(|stop| (stop, None)).chain(freezers)
}

/// Runs `here` once for each way of stopping, against a seized neighbour that will go on with `there`. That gets the
/// bytes that `here` sends with the tag [`GO`].
fn with_neighbour(
    there: impl FnOnce(&Worker, &Endpoint, &[u8]) + Send,
    here: impl Fn(Worker, Endpoint, &mut Neighbour),
) {
    let _watchdog = watchdog("a stopped neighbour");
    if let Ok(parent) = env::var(PARENT) {
        let play = || {
            let worker = context(&[("TLS", "shm"), ONLY_IN_CALLS]).worker().unwrap();
            let to_parent = worker.connect(&*parent).unwrap();
            let hello =
                format!("{} {}", rustix::thread::gettid().as_raw_nonzero(), worker.address().unwrap());
            to_parent.send(HELLO, hello).wait().unwrap();
            there(&worker, &to_parent, &to_parent.receive_message(GO).wait().unwrap());
        };
        thread::scope(|scope| process::exit(scope.spawn(play).join().is_err().into()))
    }
    for (stop, cgroup) in stops() {
        println!("{stop:?}");
        let worker = context(&[("TLS", "shm"), ONLY_IN_CALLS]).worker().unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(PARENT, worker.address().unwrap().to_string())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let hello = worker.receive_message(HELLO).wait().unwrap();
        let (thread, address) = str::from_utf8(&hello).unwrap().split_once(' ').unwrap();
        let mut neighbour = Neighbour { child, thread: thread.parse().unwrap(), stop, cgroup };
        if let Some(cgroup) = &neighbour.cgroup {
            fs::write(cgroup.join("cgroup.procs"), neighbour.child.id().to_string()).unwrap();
        }
        let endpoint = worker.connect(address).unwrap();
        drop(hello);
        neighbour.seize();
        here(worker, endpoint, &mut neighbour);
    }
}

#[test]
fn a_region_closes_while_a_put_is_stopped_which_then_writes_nothing_and_is_no_success() {
    for is_link_closed in [false, true] {
        with_neighbour(
            |_, parent, key| {
                let key = RemoteKey::from_bytes(key).unwrap();
                let put = parent.put(&key, 0, vec![1; key.len()]).wait().map(drop);
                assert!(put.and_then(|()| parent.flush().wait()).is_err());
            },
            |worker, endpoint, neighbour| {
                let region = worker.context().register(vec![0; 3 * LARGE], Access::ReadWrite).unwrap();
                endpoint.send(GO, region.key().to_bytes()).wait().unwrap();
                neighbour.stop_at(SYS_process_vm_writev, 0, || ());
                if is_link_closed {
                    endpoint.abort();
                }
                let mut memory = region.into_inner();
                memory.fill(2);
                neighbour.resume();
                assert!(neighbour.succeeds(&[&worker]));
                assert!(memory == vec![2; 3 * LARGE]);
            },
        );
    }
}

#[test]
fn a_region_closes_while_a_get_is_stopped_which_then_reads_nothing_and_is_no_success() {
    with_neighbour(
        |_, parent, key| {
            let key = RemoteKey::from_bytes(key).unwrap();
            let mut buffer = vec![0; key.len()];
            assert_eq!(kind_of(parent.get(&key, 0, &mut buffer).wait()), ErrorKind::AccessDenied);
            assert!(!buffer.contains(&2));
        },
        |worker, endpoint, neighbour| {
            let region = worker.context().register(vec![1; 3 * LARGE], Access::ReadOnly).unwrap();
            endpoint.send(GO, region.key().to_bytes()).wait().unwrap();
            // The first call checks the key.
            neighbour.stop_at(SYS_process_vm_readv, 1, || ());
            let mut memory = region.into_inner();
            memory.fill(2);
            neighbour.resume();
            assert!(neighbour.succeeds(&[&worker]));
            std::hint::black_box(memory);
        },
    );
}

const HELPED: usize = 16 << 20;

/// Stops the sender of a [`HELPED`] message where it writes a chunk itself. The receiver does no more than ask for that.
fn stop_helper(worker: &Worker, endpoint: &Endpoint, neighbour: &Neighbour) {
    endpoint.send(GO, "").wait().unwrap();
    neighbour.stop_at(SYS_process_vm_writev, 0, || {
        if worker.counters().posted_receives > 0 {
            worker.progress();
        }
    });
}

#[test]
fn a_receive_finishes_while_its_helping_sender_is_stopped_which_then_writes_nothing() {
    with_neighbour(
        |_, parent, _| drop(parent.send(1, pattern(HELPED, 1)).wait().unwrap()),
        |worker, endpoint, neighbour| {
            let receive = worker.receive(1, vec![0; HELPED]).start();
            stop_helper(&worker, &endpoint, neighbour);
            let mut buffer = receive.wait().unwrap().buffer;
            assert!(buffer == pattern(HELPED, 1));
            until(&[&worker], || worker.arm());
            buffer.fill(2);
            neighbour.resume();
            assert!(neighbour.succeeds(&[&worker]));
            assert!(buffer == vec![2; HELPED]);
        },
    );
}

#[test]
fn a_link_and_its_worker_end_while_a_helping_sender_is_stopped_which_then_writes_nothing() {
    with_neighbour(
        |_, parent, _| assert_eq!(kind_of(parent.send(1, pattern(HELPED, 1)).wait()), ErrorKind::PeerLost),
        |worker, endpoint, neighbour| {
            let mut buffer = vec![0; HELPED];
            // SAFETY: the buffer outlives the worker, and is not used until that has gone.
            let room = unsafe { slice::from_raw_parts_mut(buffer.as_mut_ptr(), HELPED) };
            let receive = endpoint.receive(1, room).start();
            stop_helper(&worker, &endpoint, neighbour);
            endpoint.abort();
            assert!(receive.wait().is_err());
            drop((worker, endpoint));
            buffer.fill(2);
            neighbour.resume();
            assert!(neighbour.succeeds(&[]));
            assert!(buffer == vec![2; HELPED]);
        },
    );
}

#[test]
fn a_put_with_the_new_key_of_a_stopped_owner_lands_and_the_mapping_comes_later() {
    with_neighbour(
        |worker, parent, _| {
            let region = worker.context().allocate(PAGE, Access::ReadWrite).unwrap();
            parent.send(1, region.key().to_bytes()).wait().unwrap();
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP).unwrap();
            until(&[], || region.atomic_u64(8).unwrap().load(SeqCst) == 5);
            assert_eq!(region.atomic_u64(0).unwrap().load(SeqCst), 7);
        },
        |worker, endpoint, neighbour| {
            neighbour.ptrace(libc::PTRACE_DETACH as _, 0);
            endpoint.send(GO, "").wait().unwrap();
            let key = RemoteKey::from_bytes(&endpoint.receive_message(1).wait().unwrap()).unwrap();
            until(&[], || neighbour.shows("status").contains("(stopped)"));
            endpoint.put(&key, 0, &7_u64.to_ne_bytes()[..]).wait().unwrap();
            endpoint.flush().wait().unwrap();
            let add = endpoint.fetch_add(&key, 8, 5_u64).start();
            neighbour.signal(libc::SIGCONT);
            // The owner makes no progress call.
            assert_eq!(add.wait().unwrap(), 0);
            assert!(neighbour.succeeds(&[&worker]));
        },
    );
}

#[test]
fn a_neighbour_that_proc_does_not_show_is_not_let_in_and_uses_the_ring() {
    let _watchdog = watchdog("a hidden /proc");
    let hidden = || {
        // SAFETY: the strings end with a zero. Only this thread, and those that it starts, get the new mounts.
        let is_hidden = unsafe {
            let private = libc::MS_REC | libc::MS_PRIVATE;
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()) == 0
                && libc::mount(c"none".as_ptr(), c"/proc".as_ptr(), c"tmpfs".as_ptr(), 0, ptr::null()) == 0
        };
        if !is_hidden {
            return skip("a hidden /proc: this user cannot mount");
        }
        let pair = Transport::named("shm").pair();
        let region = pair.b().context().register(vec![0; LARGE], Access::ReadWrite).unwrap();
        pair.to_b.put(&region.key(), 0, pattern(LARGE, 1)).wait().unwrap();
        pair.to_b.flush().wait().unwrap();
        assert_eq!(pair.to_b.counters().unwrap().direct.bytes_sent, 0);
        assert!(region.into_inner() == pattern(LARGE, 1));
        pair.to_b.send(1, pattern(LARGE, 2)).detach().unwrap();
        assert!(*pair.b().receive_message(1).wait().unwrap() == pattern(LARGE, 2));
    };
    thread::spawn(hidden).join().unwrap();
}

/// Asserts that no descriptor of a shared file, nor one opened anew, can change it.
fn assert_unwritable(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    assert!(file.write_at(b"x", 0).is_err());
    let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
    assert!(rustix::fs::fallocate(&file, punch, 0, PAGE as u64).is_err());
    // SAFETY: the kernel picks the addresses, and only what is mapped here is changed.
    unsafe {
        let map = |rights| libc::mmap(ptr::null_mut(), PAGE, rights, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_eq!(map(libc::PROT_READ | libc::PROT_WRITE), libc::MAP_FAILED);
        let readable = map(libc::PROT_READ);
        assert_ne!(readable, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(readable, PAGE, libc::PROT_READ | libc::PROT_WRITE), -1);
        libc::munmap(readable, PAGE);
    }
}

#[test]
fn the_kernel_keeps_a_neighbour_from_writing_a_read_only_region_or_the_status_page() {
    with_neighbour(
        |worker, parent, _| {
            let context = worker.context();
            let regions = [Access::ReadOnly, Access::WriteOnly, Access::None]
                .map(|access| context.allocate(PAGE, access).unwrap());
            regions[0].write(0, &[5]).unwrap();
            regions.iter().for_each(|region| drop(parent.send(1, region.key().to_bytes()).wait().unwrap()));
            parent.closed().wait().unwrap();
        },
        |worker, endpoint, neighbour| {
            neighbour.ptrace(libc::PTRACE_DETACH as _, 0);
            endpoint.send(GO, "").wait().unwrap();
            let keys = [(); 3]
                .map(|()| RemoteKey::from_bytes(&endpoint.receive_message(1).wait().unwrap()).unwrap());
            let [Some(readable), None, None] = keys.each_ref().map(|key| key.local_pointer(worker.context()))
            else {
                panic!("only the key that allows gets should have a pointer");
            };
            // SAFETY: the page is the key's own mapping.
            unsafe {
                assert_eq!(readable.read(), 5);
                assert_eq!(libc::mprotect(readable.as_ptr().cast(), PAGE, libc::PROT_WRITE), -1);
            }
            let mut checked = std::collections::HashSet::new();
            for entry in fs::read_dir(format!("/proc/{}/fd", neighbour.child.id())).unwrap() {
                let path = entry.unwrap().path();
                let name = fs::read_link(&path).unwrap_or_default().display().to_string();
                if name.contains("rucx-region") || name.contains("rucx-status") {
                    assert_unwritable(&path);
                    checked.insert(fs::metadata(&path).unwrap().ino());
                }
            }
            assert_eq!(checked.len(), 2);
        },
    );
}

#[test]
fn long_accesses_are_whole_while_the_owner_uses_the_region_too() {
    each_pair(|pair| {
        let region = pair.b().context().register(vec![0_u8; 16 + LARGE], Access::ReadWrite).unwrap();
        let (key, first) = (region.key(), region.as_ptr().align_offset(8));
        let counter = region.atomic_u64(first).unwrap();
        for seed in 0..2 {
            counter.fetch_add(1, SeqCst);
            pair.to_b.put(&key, 16, pattern(LARGE, seed)).wait().unwrap();
            pair.to_b.flush().wait().unwrap();
            assert!(pair.to_b.get(&key, 16, vec![0; LARGE]).wait().unwrap().buffer == pattern(LARGE, seed));
        }
        assert_eq!(counter.load(SeqCst), 2);
    });
}

/// Linux lets a file be in only 500 `epoll` sets that are themselves in one, as the progress thread has them.
#[test]
fn a_worker_has_more_than_500_neighbours_that_sleep_in_event_loops() {
    use rustix::event::epoll;
    let _watchdog = watchdog("neighbours");
    let (server, clients) = (context(&[("TLS", "shm")]).worker().unwrap(), context(&[("TLS", "shm")]));
    let event_loop = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let connect = |_| {
        let client = clients.worker().unwrap();
        epoll::add(&event_loop, &client, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        let endpoint = client.connect(server.address().unwrap()).unwrap();
        endpoint.connected().wait().unwrap();
        endpoint
    };
    let endpoints: Vec<_> = (0..510).map(connect).collect();
    drop(server);
    endpoints.iter().for_each(|endpoint| _ = endpoint.closed().wait());
}
