//! Two connected workers on each transport.
//!
//! `RUCX_TEST_TRANSPORTS=shm,tcp4` picks from [`TRANSPORTS`], and `RUCX_TEST_DEVICES` replaces `lo` as the
//! value of `NET_DEVICES`. Over RDMA, which needs `scripts/rdma-vm`, contexts take turns at [`PORTS`].

use std::any::Any;
use std::cell::Cell;
use std::fmt::Debug;
use std::io::Write;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::task::{self, Poll, Waker};
use std::time::Duration;
use std::{env, io, process, thread};

use rucx::{Config, Context, Endpoint, Error, ErrorKind, PathState, Worker};

/// Around each point at which a message changes protocol.
pub const SIZES: &[usize] = &[0, 1, 8, 47, 48, 49, 1000, 8191, 8192, 8193, 65_537, 300_000, LARGE];
/// Large enough to wait at its sender on every transport.
pub const LARGE: usize = (3 << 20) + 5;
/// The setting for tests that need a worker to stand still between its calls.
pub const ONLY_IN_CALLS: (&str, &str) = ("BACKGROUND_PROGRESS", "n");
/// A timeout that is meant to pass.
pub const SHORT: Duration = Duration::from_millis(30);
/// A timeout that is not.
pub const LONG: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, PartialEq)]
pub enum Meeting {
    /// One worker is both sides.
    Loopback,
    Address,
    Listener(&'static str),
}

pub struct Transport {
    pub name: &'static str,
    /// The value of the `TLS` setting.
    tls: &'static str,
    pub meeting: Meeting,
    /// What `Path::transport` calls it.
    pub path: &'static str,
    /// Whether it runs unasked, since it needs no special machine.
    by_default: bool,
}

const TRANSPORTS: &[Transport] = &[
    Transport { name: "self", tls: "self", meeting: Meeting::Loopback, path: "self", by_default: true },
    Transport { name: "shm", tls: "shm", meeting: Meeting::Address, path: "shm", by_default: true },
    Transport { name: "shm-no-cma", tls: "mm", meeting: Meeting::Address, path: "shm", by_default: true },
    Transport { name: "shm-listener", tls: "shm,tcp", meeting: IPV4, path: "shm", by_default: true },
    Transport { name: "tcp", tls: "tcp", meeting: Meeting::Address, path: "tcp", by_default: true },
    Transport { name: "tcp4", tls: "tcp", meeting: IPV4, path: "tcp", by_default: true },
    Transport { name: "encrypted", tls: "tcp", meeting: IPV4, path: "tcp", by_default: true },
    Transport { name: "tcp6", tls: "tcp", meeting: IPV6, path: "tcp", by_default: true },
    Transport { name: "rc", tls: "rc", meeting: Meeting::Address, path: "rc", by_default: false },
    Transport { name: "rc-listener", tls: "rc", meeting: IPV4, path: "rc", by_default: false },
    Transport { name: "ud", tls: "ud", meeting: Meeting::Address, path: "ud", by_default: false },
    Transport { name: "ud-listener", tls: "ud", meeting: IPV4, path: "ud", by_default: false },
];
const PORTS: [&str; 2] = ["rxe0:1", "rxe1:1"];
const IPV4: Meeting = Meeting::Listener("127.0.0.1:0");
const IPV6: Meeting = Meeting::Listener("[::1]:0");

thread_local! {
    /// Which of the ports the next context gets.
    pub static TURN: Cell<usize> = const { Cell::new(0) };
}

impl Transport {
    pub fn named(name: &str) -> &'static Self {
        let found = TRANSPORTS.iter().find(|transport| transport.name == name);
        found.unwrap_or_else(|| panic!("RUCX_TEST_TRANSPORTS: there is no transport named {name:?}"))
    }

    fn chosen() -> Vec<&'static Self> {
        if let Ok(names) = env::var("RUCX_TEST_TRANSPORTS") {
            return names.split(',').map(Self::named).collect();
        }
        let usable = |transport: &&Self| match transport.meeting {
            Meeting::Listener(address) if TcpListener::bind(address).is_err() => {
                // Not `eprintln`, which the harness would hide.
                let _ = writeln!(io::stderr(), "SKIPPED {}: this machine lacks {address}", transport.name);
                false
            }
            _ => transport.by_default,
        };
        TRANSPORTS.iter().filter(usable).collect()
    }

    pub fn is_rdma(&self) -> bool {
        ["rc", "ud"].contains(&self.path)
    }

    pub fn context(&self, settings: &[(&str, &str)]) -> Context {
        let port = ("NET_DEVICES", PORTS[TURN.replace(TURN.get() + 1) % PORTS.len()]);
        let port = self.is_rdma().then_some(port);
        let encryption = (self.name == "encrypted").then_some(("ENCRYPTION", "required"));
        context(&[&[("TLS", self.tls)], port.as_slice(), encryption.as_slice(), settings].concat())
    }

    pub fn pair(&self) -> Pair {
        self.pair_with(&[])
    }

    /// A pair in which a [`LARGE`] write begins at once, and cannot end before it is read.
    pub fn cramped_pair(&self) -> Pair {
        self.pair_with(&[("MAX_UNEXPECTED", "64K")])
    }

    pub fn pair_with(&self, settings: &[(&str, &str)]) -> Pair {
        let a = self.context(settings).worker().unwrap();
        if self.meeting == Meeting::Loopback {
            let to_b = a.connect(a.address().unwrap()).unwrap();
            return Pair { to_a: to_b.clone(), to_b, a, other: None };
        }
        let b = self.context(settings).worker().unwrap();
        let (to_b, to_a) = self.join(&a, &b);
        Pair { to_b, to_a, a, other: Some(b) }
    }

    /// Both ends of a new connection, once it has moved to this transport.
    pub fn join(&self, a: &Worker, b: &Worker) -> (Endpoint, Endpoint) {
        let ends = match self.meeting {
            Meeting::Listener(address) => {
                let listener = b.listen(address).unwrap();
                (a.connect(listener.local_address()).unwrap(), listener.accept().wait().unwrap())
            }
            _ => (a.connect(b.address().unwrap()).unwrap(), b.connect(a.address().unwrap()).unwrap()),
        };
        until(&[a, b], || [&ends.0, &ends.1].iter().all(|end| self.carries(end)));
        ends
    }

    pub fn carries(&self, endpoint: &Endpoint) -> bool {
        assert!(endpoint.failure().is_none(), "{:?}", endpoint.failure());
        endpoint
            .paths()
            .iter()
            .any(|path| matches!(path.state, PathState::Main) && path.transport == self.path)
    }
}

pub struct Pair {
    pub to_b: Endpoint,
    pub to_a: Endpoint,
    pub a: Worker,
    other: Option<Worker>,
}

impl Pair {
    pub fn b(&self) -> &Worker {
        self.other.as_ref().unwrap_or(&self.a)
    }

    pub fn into_parts(self) -> [Box<dyn Any>; 4] {
        [Box::new(self.to_b), Box::new(self.to_a), Box::new(self.a), Box::new(self.other)]
    }

    pub fn until(&self, condition: impl FnMut() -> bool) {
        until(&[&self.a, self.b()], condition);
    }

    /// Returns once all that `a` has sent so far has reached `b`.
    pub fn catch_up(&self) {
        const MARK: u64 = 0xca7c4;
        self.to_b.send(MARK, b"").detach().unwrap();
        self.b().receive(MARK, &mut []).wait().unwrap();
    }
}

/// Makes progress on the workers until `condition` holds.
pub fn until(workers: &[&Worker], mut condition: impl FnMut() -> bool) {
    while !condition() {
        if workers.iter().filter(|worker| worker.progress()).count() == 0 {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Polls with a waker that does nothing.
pub fn poll_once<F: IntoFuture>(future: F) -> Poll<F::Output> {
    pin!(future.into_future()).poll(&mut task::Context::from_waker(Waker::noop()))
}

pub fn context(settings: &[(&str, &str)]) -> Context {
    let devices = env::var("RUCX_TEST_DEVICES").unwrap_or_else(|_| "lo".into());
    let mut config = Config::default().with("NET_DEVICES", &devices).unwrap();
    for (name, value) in settings {
        config.set(name, value).unwrap();
    }
    Context::with_config(config).unwrap()
}

/// Ends the process if it is not dropped in time, since a test that hangs cannot be stopped alone.
pub fn watchdog(what: &str) -> Sender<()> {
    let what = format!("{} ({what})", thread::current().name().unwrap_or("a test"));
    let (sender, receiver) = mpsc::channel();
    let limit =
        env::var("RUCX_TEST_SECONDS").map_or(LONG / 2, |limit| Duration::from_secs(limit.parse().unwrap()));
    thread::spawn(move || {
        if receiver.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(io::stderr(), "{what} hangs");
            process::exit(1);
        }
    });
    sender
}

pub fn each_transport(mut test: impl FnMut(&'static Transport)) {
    for transport in Transport::chosen() {
        println!("over {}", transport.name);
        let _watchdog = watchdog(transport.name);
        TURN.set(0);
        test(transport);
    }
}

/// Each transport that joins two different workers.
pub fn each_remote_transport(mut test: impl FnMut(&'static Transport)) {
    each_transport(|transport| {
        if transport.meeting != Meeting::Loopback {
            test(transport);
        }
    });
}

pub fn each_pair(test: impl Fn(&Pair)) {
    each_transport(|transport| test(&transport.pair()));
}

pub fn each_remote_pair(test: impl Fn(Pair)) {
    each_remote_transport(|transport| test(transport.pair()));
}

/// Bytes in which a shift, a gap or another seed shows.
pub fn pattern(length: usize, seed: u64) -> Vec<u8> {
    const PERIOD: u64 = 4099;
    let byte = |index: u64| ((index + seed * PERIOD).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let period: Vec<u8> = (0..PERIOD.min(length as u64)).map(byte).collect();
    let mut bytes = period.repeat(length.div_ceil(PERIOD as usize));
    bytes.truncate(length);
    bytes
}

#[track_caller]
pub fn error_of<T, E: Into<Error> + Debug>(result: Result<T, E>) -> Error {
    result.err().expect("this should have failed").into()
}

#[track_caller]
pub fn kind_of<T, E: Into<Error> + Debug>(result: Result<T, E>) -> ErrorKind {
    error_of(result).kind()
}
