//! The other side of a measurement: a second copy of this program, here or on another host.
//!
//! The client sends a request, and reads every answer to it even when a test fails. So the control channel stays in step,
//! and `rucx doctor` can go on to the next path.

mod connect;
mod control;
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

use crate::measure::{Measurement, Side, Test, TestRun};
use connect::Method;
use control::ControlChannel;
pub use control::printable;
pub use route::Route;
pub use server::serve_parent;

/// Makes the program [the child](serve_parent) of another.
pub const CHILD_FLAG: &str = "--serve-parent";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Where the other side is.
#[derive(Args)]
pub struct PeerOptions {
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

impl PeerOptions {
    pub fn serve(&self, context: &Context, cpus: &[usize]) -> Result<()> {
        server::listen(context, self.host.as_deref(), self.port, cpus)
    }
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// The answers are whether the server agrees, one for each thread, and how the test ended. With a client id,
    /// threads go through the listener.
    Measure {
        test: Test,
        route: Option<Route>,
        client_id: Option<u64>,
    },
    /// The answer is a list of [`RouteAddress`].
    Addresses,
    End,
}

/// The address of a worker of the server's that has a single route.
#[derive(Serialize, Deserialize)]
pub struct RouteAddress {
    pub route: Route,
    pub address: Result<String, String>,
}

/// The client's view of the other side.
pub struct Peer {
    control: ControlChannel,
    context: Context,
    cpus: Vec<usize>,
    location: Location,
}

enum Location {
    Child(Child),
    Server(String),
}

impl Peer {
    /// Starts a child process, whose threads take the `cpus` in the second list.
    pub fn start(context: &Context, [cpus, theirs]: [Vec<usize>; 2]) -> Result<Self> {
        let spawn = || -> std::io::Result<_> {
            let (ours, childs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg(CHILD_FLAG).args(theirs.iter().map(usize::to_string));
            Ok((ours, command.stdin(OwnedFd::from(childs)).stdout(Stdio::null()).spawn()?))
        };
        let (socket, child) = spawn().context("cannot start a second process")?;
        let control = ControlChannel::Local(BufReader::new(socket));
        Self { control, context: context.clone(), cpus, location: Location::Child(child) }.check_version()
    }

    /// Connects to `--listen`.
    pub fn dial(context: &Context, host: &str, port: u16, cpus: Vec<usize>) -> Result<Self> {
        let server = socket_text(host, port)?;
        let endpoint = control_worker(context)?.connect(&server)?;
        endpoint.connected().wait().map_err(|error| match error.kind() {
            ErrorKind::Refused => anyhow::anyhow!("{error}; start `--listen` there first"),
            _ => error.into(),
        })?;
        let (control, location) = (ControlChannel::Remote(endpoint), Location::Server(server));
        Self { control, context: context.clone(), cpus, location }.check_version()
    }

    fn check_version(mut self) -> Result<Self> {
        self.control.send(Ok(VERSION))?;
        self.control.receive::<()>()??;
        Ok(self)
    }

    /// Runs a test on the best path, or between this side's route and the other's.
    pub fn measure(
        &mut self,
        test: &Test,
        routes: Option<[&Route; 2]>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Measurement> {
        let context =
            routes.map_or_else(|| Ok(self.context.clone()), |[ours, _]| ours.restrict(&self.context))?;
        // A firewall may pass only the listener's port. A single route, though, can be reached only by address.
        let (method, client_id) = match &self.location {
            Location::Server(server) if routes.is_none() => {
                let id = RandomState::new().hash_one(());
                (Method::Dial(server, id), Some(id))
            }
            _ => (Method::Addresses, None),
        };
        let route = routes.map(|[_, theirs]| theirs.clone());
        self.control.send(Ok(Request::Measure { test: test.clone(), route, client_id }))?;
        self.control.receive::<()>()??;

        let connect = method.connector(&mut self.control);
        let run =
            TestRun { test, side: Side::Client, context: &context, cpus: &self.cpus, connect: &connect };
        let ours = run.run(progress);
        drop(connect);
        match (ours, self.control.receive::<()>().flatten()) {
            // The other side's error is the cause, and ours only its effect.
            (Err(ours), Err(theirs)) if is_peer_gone(&ours) => Err(theirs),
            (Ok(_), Err(theirs)) => Err(theirs),
            (ours, _) => ours?.context("the test has no thread"),
        }
    }

    /// The workers last until the next call, or the end.
    pub fn addresses(&mut self) -> Result<Vec<RouteAddress>> {
        self.control.send(Ok(Request::Addresses))?;
        self.control.receive()?
    }

    /// Tells the other side how it all ended, so that its exit status agrees with ours.
    pub fn end<T>(mut self, outcome: Result<T>) -> Result<T> {
        // The outcome stands, whether or not it arrives.
        let _ =
            self.control.send(outcome.as_ref().map(|_| Request::End).map_err(|error| format!("{error:#}")));
        outcome
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        match (&mut self.location, &self.control) {
            (Location::Child(child), _) => drop(child.kill().and_then(|()| child.wait())),
            (_, ControlChannel::Remote(endpoint)) => {
                drop(endpoint.close().timeout(Duration::from_secs(2)).wait())
            }
            _ => {}
        }
    }
}

/// Whether the error says no more than that the other side has stopped.
fn is_peer_gone(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(rucx::Error::kind);
    matches!(kind, Some(ErrorKind::PeerLost | ErrorKind::PeerClosed | ErrorKind::Unreachable))
}

/// A worker for the control channel, which stays on TCP whichever transports are being tested.
fn control_worker(context: &Context) -> Result<Worker> {
    let mut config = context.config().clone().with("TLS", "all")?;
    // Any RDMA ports in that list are of no use to TCP, and would get a warning.
    if config.get("NET_DEVICES") != Some("all") {
        let routes = Route::all(&Context::with_config(config.clone())?);
        let interfaces = routes.iter().filter(|route| route.transport == "tcp").map(|route| &*route.device);
        // An empty list is the default.
        config.set("NET_DEVICES", &interfaces.collect::<Vec<_>>().join(","))?;
    }
    Ok(Context::with_config(config.with("TLS", "tcp")?)?.worker()?)
}

/// `host:port`. A host that has a port already keeps it.
fn socket_text(host: &str, port: u16) -> Result<String> {
    let text = match host.matches(':').count() {
        0 => format!("{host}:{port}"),
        _ if host.ends_with(']') => format!("{host}:{port}"),
        2.. if !host.starts_with('[') => format!("[{host}]:{port}"),
        _ => host.to_owned(),
    };
    let is_valid =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    ensure!(is_valid, "{host:?} is neither a host nor `host:port`");
    Ok(text)
}
