//! The thread that keeps links alive while their workers compute or sleep, and makes their queue pairs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::iface::Shared;
use crate::{Error, Iface, Result};

/// How long the thread sleeps when all is quiet, and when some iface has work under way.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
const BUSY_INTERVAL: Duration = Duration::from_millis(3);
/// How often it reads the devices' asynchronous events.
const EVENT_INTERVAL: Duration = Duration::from_secs(1);

enum Command {
    Add(Weak<Shared>),
    RunJobs(Weak<Shared>),
    Stop,
}

/// Acknowledges, retransmits, sends keepalives and posts receives for every iface that its worker is not polling.
pub struct AsyncThread {
    running: Option<(mpsc::Sender<Command>, JoinHandle<()>)>,
    process: u32,
}

impl AsyncThread {
    /// Starts the thread, which inherits the caller's signal mask. While it has an iface, it calls `each_round` at least ten
    /// times a second.
    pub fn start(each_round: impl Fn() + Send + 'static) -> Result<Self> {
        let (sender, commands) = mpsc::channel();
        let thread =
            std::thread::Builder::new().name("rucx-rdma".into()).spawn(move || run(&commands, each_round));
        let thread = thread.map_err(|error| Error::os("pthread_create", error.raw_os_error()))?;
        Ok(Self { running: Some((sender, thread)), process: std::process::id() })
    }

    /// Progresses `iface` for as long as both live.
    pub fn add(&self, iface: &Iface) {
        if let Some((sender, _)) = &self.running {
            let (sender, shared) = (sender.clone(), Arc::downgrade(&iface.0));
            _ = sender.send(Command::Add(shared.clone()));
            iface.0.on_job(move || _ = sender.send(Command::RunJobs(shared.clone())));
        }
    }
}

impl Drop for AsyncThread {
    fn drop(&mut self) {
        match self.running.take() {
            Some((sender, thread)) if self.process == std::process::id() => {
                _ = sender.send(Command::Stop);
                _ = thread.join();
            }
            // A forked child has no such thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

fn run(commands: &mpsc::Receiver<Command>, each_round: impl Fn()) {
    let mut ifaces: Vec<Weak<Shared>> = Vec::new();
    let mut next_events = Instant::now();
    loop {
        let (now, mut busy) = (Instant::now(), false);
        let takes_events = now >= next_events;
        if takes_events {
            next_events = now + EVENT_INTERVAL;
        }
        ifaces.retain(|iface| {
            let Some(iface) = iface.upgrade() else { return false };
            if takes_events {
                iface.port.device.handle_events();
            }
            busy |= iface.progress_if_unpolled(now);
            true
        });
        each_round();
        let pause = if busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
        match commands.recv_timeout(if ifaces.is_empty() { Duration::MAX } else { pause }) {
            Ok(Command::Add(iface)) => ifaces.push(iface),
            Ok(Command::RunJobs(iface)) => iface.upgrade().iter().for_each(|iface| iface.run_job()),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
