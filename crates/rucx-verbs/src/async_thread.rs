//! The thread that keeps links alive while their workers compute or sleep.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::iface::Shared;
use crate::{Device, Error, Iface, Result};

/// How long the thread sleeps when all is quiet, and when some iface has work under way.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
const BUSY_INTERVAL: Duration = Duration::from_millis(3);
/// How often it reads the devices' asynchronous events.
const EVENT_INTERVAL: Duration = Duration::from_secs(1);

type Watched = (Weak<Shared>, Arc<Device>);

/// Acknowledges, retransmits, sends keepalives and posts receives for every iface that its worker is not polling.
pub struct AsyncThread {
    running: Option<(mpsc::Sender<Watched>, JoinHandle<()>)>,
    process: u32,
}

impl AsyncThread {
    /// Starts the thread, which inherits the caller's signal mask.
    pub fn start() -> Result<Self> {
        let (sender, added) = mpsc::channel();
        let thread = std::thread::Builder::new().name("rucx-rdma".into()).spawn(move || run(&added));
        let thread = thread.map_err(|error| Error::os("pthread_create", error.raw_os_error()))?;
        Ok(Self { running: Some((sender, thread)), process: std::process::id() })
    }

    /// Progresses `iface` for as long as both live.
    pub fn add(&self, iface: &Iface) {
        if let Some((sender, _)) = &self.running {
            _ = sender.send((Arc::downgrade(&iface.0), iface.port().device().clone()));
        }
    }
}

impl Drop for AsyncThread {
    fn drop(&mut self) {
        match self.running.take() {
            Some((sender, thread)) if self.process == std::process::id() => {
                drop(sender);
                _ = thread.join();
            }
            // A forked child has no such thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

fn run(added: &mpsc::Receiver<Watched>) {
    let mut ifaces: Vec<Watched> = Vec::new();
    let mut next_events = Instant::now();
    loop {
        let (now, mut busy) = (Instant::now(), false);
        if now >= next_events {
            next_events = now + EVENT_INTERVAL;
            ifaces.iter().for_each(|(_, device)| device.handle_events());
        }
        ifaces.retain(|(iface, _)| {
            let Some(iface) = iface.upgrade() else { return false };
            busy |= iface.progress_if_unpolled(now);
            true
        });
        let pause = if busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
        match added.recv_timeout(if ifaces.is_empty() { Duration::MAX } else { pause }) {
            Ok(iface) => ifaces.push(iface),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
