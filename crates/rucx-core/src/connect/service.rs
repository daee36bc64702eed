//! A context's service thread, started at first need, which runs the tasks of this module.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc::{Sender, channel};
use tokio::task::AbortHandle;

use crate::sys::fork::Birth;
use crate::sys::{Thread, is_realtime, may_be_runnable, spawn_without_signals};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Service {
    running: OnceLock<Running>,
    birth: Birth,
}

struct Running {
    runtime: Handle,
    /// The thread ends when the last clone of this has gone.
    needed: Sender<()>,
    thread: Thread,
    thread_id: rustix::process::Pid,
}

/// A task, which ends when this is dropped.
pub(crate) struct Task(Option<AbortHandle>, Birth);

impl Service {
    pub fn new() -> Self {
        Self { running: OnceLock::new(), birth: Birth::now() }
    }

    /// Whether this is a forked child's copy, which has no thread.
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    /// Racing callers may each start a thread. The loser's ends when its `Running` is dropped.
    fn running(&self) -> Result<&Running> {
        if self.is_inherited() {
            return Err(Error::new(ErrorKind::Closed, "a forked child must make a context of its own"));
        }
        if let Some(running) = self.running.get() {
            return Ok(running);
        }
        let running = Running::start()?;
        Ok(self.running.get_or_init(|| running))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
        Ok(Task::on(&self.running()?.runtime, task))
    }

    /// Lends the thread this core for a moment, if it has work and the caller's policy would never let it run.
    pub fn make_way(&self) {
        if let Some(running) = self.running.get()
            && is_realtime()
            && may_be_runnable(running.thread_id)
        {
            // Yielding would help only a thread of the same priority.
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Starts a task that the service finishes before it stops.
    pub fn finish(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(Running { runtime, needed, .. }) = self.running() {
            let needed = needed.clone();
            runtime.spawn(async move {
                task.await;
                drop(needed);
            });
        }
    }
}

impl Running {
    fn start() -> Result<Self> {
        const ACTION: &str = "starting the service thread";
        let (needed, mut unneeded) = channel::<()>(1);
        let (sender, started) = mpsc::sync_channel(1);
        // The runtime is made and dropped on its own thread, since the caller may be inside another.
        let thread = spawn_without_signals("rucx", move || {
            match Builder::new_current_thread().enable_io().enable_time().build() {
                Ok(runtime) => {
                    let _ = sender.send(Ok((runtime.handle().clone(), rustix::thread::gettid())));
                    runtime.block_on(unneeded.recv());
                    runtime.shutdown_background();
                }
                Err(error) => _ = sender.send(Err(Error::system(ACTION, error))),
            }
        });
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Exhausted, format!("{ACTION}: {error}; check `ulimit -u` and `ulimit -v`"))
        })?;
        let (runtime, thread_id) =
            started.recv().map_err(|_| Error::new(ErrorKind::Other, format!("{ACTION} failed")))??;
        Ok(Self { runtime, needed, thread, thread_id })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let Some(running) = self.running.take() else { return };
        if self.is_inherited() {
            // The thread does not exist in a forked child, and the runtime's locks may be held for ever.
            return std::mem::forget(running);
        }
        drop(running.needed);
        running.thread.join();
    }
}

impl Task {
    /// Starts one from the service thread itself.
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::on(&Handle::current(), task)
    }

    fn on(runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Some(runtime.spawn(task).abort_handle()), Birth::now())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        match self.0.take() {
            Some(handle) if !self.1.is_inherited() => handle.abort(),
            handle => std::mem::forget(handle),
        }
    }
}
