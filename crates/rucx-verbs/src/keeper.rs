//! The thread that keeps links alive while their workers compute or sleep.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::rail::Shared;
use crate::{Device, Error, Iface, Result};

/// How long the thread sleeps when all is quiet, and when some rail has work under way.
const LEISURE: Duration = Duration::from_millis(100);
const HURRY: Duration = Duration::from_millis(3);

type Charge = (Weak<Shared>, Arc<Device>);

/// Acknowledges, repeats, probes and restocks for every rail that its worker is not polling.
pub struct AsyncThread {
    running: Option<(mpsc::Sender<Charge>, JoinHandle<()>)>,
    process: u32,
}

impl AsyncThread {
    /// Starts the thread, which inherits the caller's signal mask.
    pub fn start() -> Result<Self> {
        let (sender, charges) = mpsc::channel();
        let thread = std::thread::Builder::new().name("rucx-rdma".into()).spawn(move || run(&charges));
        let thread = thread.map_err(|error| Error::Call {
            name: "pthread_create",
            errno: error.raw_os_error().unwrap_or(0),
        })?;
        Ok(Self { running: Some((sender, thread)), process: std::process::id() })
    }

    /// Looks after `rail` for as long as both live.
    pub fn add(&self, rail: &Iface) {
        if let Some((sender, _)) = &self.running {
            _ = sender.send((rail.downgrade(), rail.port().device().clone()));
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

fn run(new_charges: &mpsc::Receiver<Charge>) {
    let mut charges: Vec<Charge> = Vec::new();
    let mut next_events = Instant::now();
    loop {
        let (now, mut hurry) = (Instant::now(), false);
        if now >= next_events {
            next_events = now + 10 * LEISURE;
            charges.iter().for_each(|(_, device)| device.handle_events());
        }
        charges.retain(|(rail, _)| rail.upgrade().inspect(|rail| hurry |= rail.stand_in(now)).is_some());
        let pause = if hurry { HURRY } else { LEISURE };
        match new_charges.recv_timeout(if charges.is_empty() { Duration::MAX } else { pause }) {
            Ok(charge) => charges.push(charge),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
