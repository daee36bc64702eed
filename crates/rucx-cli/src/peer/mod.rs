//! The other side of a measurement: a second copy of this program, here or on another host.
//!
//! The client sends a request, and reads every answer to it even when a test fails. So the line stays in step,
//! and `rucx doctor` can go on to the next path.

mod line;
mod meeting;
mod route;
mod server;

use std::hash::{BuildHasher, RandomState};
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueHint};
use rucx::{Context, ErrorKind, Worker};
use serde::{Deserialize, Serialize};

use crate::measure::{Bench, Measurement, Test};
use line::Line;
pub use line::printable;
use meeting::{Usher, Way};
pub use route::Route;
pub use server::serve_parent;

/// Makes the program [the child](serve_parent) of another.
pub const CHILD_FLAG: &str = "--serve-parent";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Where the other side is.
#[derive(Args)]
pub struct Place {
    /// The host on which `--listen` waits, or with `--listen` the address to wait at
    #[arg(value_hint = ValueHint::Hostname)]
    pub host: Option<String>,

    /// Wait for one client on another host, and do as it asks
    #[arg(long)]
    pub listen: bool,

    /// The TCP port of `--listen`
    #[arg(short, long, default_value_t = 13337)]
    pub port: u16,
}

impl Place {
    pub fn serve(&self, context: &Context, cpus: &[usize]) -> Result<()> {
        server::listen(context, self.host.as_deref(), self.port, cpus)
    }
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// The answers are whether the server agrees, one for each lane, and how the test ended. With a client id,
    /// lanes go through the listener.
    Measure {
        test: Test,
        route: Option<Route>,
        client_id: Option<u64>,
    },
    /// The answer is a list of [`Offer`].
    Offers,
    End,
}

/// A worker of the server's that has a single route.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub route: Route,
    pub address: Result<String, String>,
}

/// The client's view of the other side.
pub struct Peer {
    line: Line,
    context: Context,
    cpus: Vec<usize>,
    whereabouts: RendezvousState,
}

enum RendezvousState {
    Child(Child),
    Server(String),
}

impl Peer {
    /// Starts a child process, whose lanes take the `cpus` in the second list.
    pub fn start(context: &Context, cpus: [Vec<usize>; 2]) -> Result<Self> {
        let [cpus, theirs] = cpus;
        let spawn = || -> std::io::Result<_> {
            let (ours, childs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg(CHILD_FLAG).args(theirs.iter().map(usize::to_string));
            Ok((ours, command.stdin(OwnedFd::from(childs)).stdout(Stdio::null()).spawn()?))
        };
        let (socket, child) = spawn().context("cannot start a second process")?;
        let line = Line::Local(BufReader::new(socket));
        Self { line, context: context.clone(), cpus, whereabouts: RendezvousState::Child(child) }.greet()
    }

    /// Connects to `--listen`.
    pub fn dial(context: &Context, host: &str, port: u16, cpus: Vec<usize>) -> Result<Self> {
        let server = socket_text(host, port)?;
        let endpoint = line_worker(context)?.connect(&server)?;
        endpoint.connected().wait().map_err(|error| match error.kind() {
            ErrorKind::Refused => anyhow::anyhow!("{error}; start `--listen` there first"),
            _ => error.into(),
        })?;
        let (line, whereabouts) = (Line::Remote(endpoint), RendezvousState::Server(server));
        Self { line, context: context.clone(), cpus, whereabouts }.greet()
    }

    fn greet(mut self) -> Result<Self> {
        self.line.send(Ok(VERSION))?;
        self.line.receive::<()>()??;
        Ok(self)
    }

    /// Runs a test on the best path, or between this side's route and the other's.
    pub fn measure(
        &mut self,
        test: &Test,
        routes: Option<[&Route; 2]>,
        show: &mut dyn FnMut(f64),
    ) -> Result<Measurement> {
        let context =
            routes.map_or_else(|| Ok(self.context.clone()), |[ours, _]| ours.confine(&self.context))?;
        let (way, client_id) = match &self.whereabouts {
            RendezvousState::Server(server) if routes.is_none() => {
                let id = RandomState::new().hash_one(());
                (Way::Dial(server, id), Some(id))
            }
            _ => (Way::Addresses, None),
        };
        let route = routes.map(|[_, theirs]| theirs.clone());
        self.line.send(Ok(Request::Measure { test: test.clone(), route, client_id }))?;
        self.line.receive::<()>()??;

        let meeting = &Usher::new(&mut self.line, way);
        let ours = Bench { test, context: &context, cpus: &self.cpus, meeting }.lead(show);
        match (ours, self.line.receive::<()>().and_then(|theirs| theirs)) {
            (Err(ours), Err(theirs)) if is_only_an_echo(&ours) => Err(theirs),
            (Ok(_), Err(theirs)) => Err(theirs),
            (ours, _) => ours,
        }
    }

    /// The workers last until the next call, or the end.
    pub fn offers(&mut self) -> Result<Vec<Offer>> {
        self.line.send(Ok(Request::Offers))?;
        self.line.receive()?
    }

    /// Tells the other side how it all ended, so that its exit status agrees with ours.
    pub fn end<T>(mut self, outcome: Result<T>) -> Result<T> {
        // The outcome stands, whether or not it is heard.
        let _ = self.line.send(outcome.as_ref().map(|_| Request::End).map_err(|error| format!("{error:#}")));
        outcome
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        match (&mut self.whereabouts, &self.line) {
            (RendezvousState::Child(child), _) => drop(child.kill().and_then(|()| child.wait())),
            (_, Line::Remote(endpoint)) => drop(endpoint.close().timeout(Duration::from_secs(2)).wait()),
            _ => {}
        }
    }
}

/// Whether the error says no more than that the other side has stopped.
fn is_only_an_echo(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(rucx::Error::kind);
    matches!(kind, Some(ErrorKind::PeerLost | ErrorKind::PeerClosed))
}

/// A worker for the line, which stays on TCP whichever transports are being tested.
fn line_worker(context: &Context) -> Result<Worker> {
    let config = context.config().clone().with("TLS", "tcp")?;
    let mut context = Context::with_config(config.clone())?;
    // `NET_DEVICES` names only RDMA ports.
    if Route::all(&context).is_empty() {
        context = Context::with_config(config.with("NET_DEVICES", "all")?)?;
    }
    Ok(context.worker()?)
}

/// `host:port`. A host that has a port already keeps it.
fn socket_text(host: &str, port: u16) -> Result<String> {
    let text = match host.matches(':').count() {
        0 => format!("{host}:{port}"),
        _ if host.ends_with(']') => format!("{host}:{port}"),
        2.. if !host.starts_with('[') => format!("[{host}]:{port}"),
        _ => host.to_owned(),
    };
    let is_sound =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    ensure!(is_sound, "{host:?} is neither a host nor `host:port`");
    Ok(text)
}
