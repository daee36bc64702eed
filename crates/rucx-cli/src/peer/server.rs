//! The side that does as it is asked: a child process, or `--listen` on another host. It serves one client.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::fd::AsFd;

use anyhow::{Context as _, Result, ensure};
use rucx::{Context, ErrorKind, Listener, Worker};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::line::Line;
use super::meeting::{Usher, Way};
use super::{Offer, Request, Route, VERSION, socket_text};
use crate::measure::Bench;

/// Serves the parent process, whose socket is standard input. The parent reports every error.
pub fn serve_parent(cpus: &[OsString]) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let cpus: Vec<_> = cpus.iter().filter_map(|cpu| cpu.to_str()?.parse().ok()).collect();
    let line = Line::Local(BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    let context = Context::with_config(crate::settings()?)?;
    // The log begins only now, since the parent has given the same warnings about the settings.
    let _ = context.config().init_logging();
    let _ = Server { line, listener: None, context, cpus: &cpus }.serve();
    Ok(())
}

/// Serves the first client that comes to `host`, or to any address.
pub fn listen(context: &Context, host: Option<&str>, port: u16, cpus: &[usize]) -> Result<()> {
    let worker = super::line_worker(context)?;
    let listener = match worker.listen(socket_text(host.unwrap_or("::"), port)?) {
        Err(error) if host.is_none() && error.kind() != ErrorKind::AddressInUse => {
            worker.listen(("0.0.0.0", port))
        }
        listening => listening,
    }?;
    eprintln!("waiting for a client at {}", listener.local_address());
    let endpoint = listener.accept().wait()?;
    if let Some(client) = endpoint.remote_address() {
        eprintln!("serving {}", client.ip().to_canonical());
    }
    Server { line: Line::Remote(endpoint), listener: Some(listener), context: context.clone(), cpus }.serve()
}

struct Server<'a> {
    line: Line,
    listener: Option<Listener>,
    context: Context,
    cpus: &'a [usize],
}

impl Server<'_> {
    fn serve(mut self) -> Result<()> {
        let version = self.line.receive::<String>()??;
        let agreed = (version == VERSION).then_some(());
        self.line.report(
            agreed.with_context(|| format!("the server is rucx {VERSION}, the client {version:?}")),
        )??;

        let mut _on_offer = Vec::new();
        loop {
            // The client sends an error if it gives up.
            match self.line.receive()?? {
                Request::Measure { test, route, client_id } => {
                    let context = test.check(1).and_then(|()| self.context_for(route.as_ref()));
                    let Ok(context) = self.line.report(context)? else { continue };
                    let way = self.listener.as_ref().zip(client_id);
                    let way = way.map_or(Way::Addresses, |(listener, id)| Way::Accept(listener, id));
                    let meeting = &Usher::new(&mut self.line, way);
                    let outcome = Bench { test: &test, context: &context, cpus: self.cpus, meeting }.follow();
                    let _reported = self.line.report(outcome)?;
                }
                Request::Offers => {
                    let offers: Vec<_>;
                    (offers, _on_offer) =
                        Route::outward(&self.context).into_iter().map(|route| self.offer(route)).unzip();
                    self.line.send(Ok(offers))?;
                }
                Request::End => return Ok(()),
            }
        }
    }

    fn context_for(&self, route: Option<&Route>) -> Result<Context> {
        ensure!(!Route::outward(&self.context).is_empty(), "the settings leave no path to another process");
        route.map_or_else(|| Ok(self.context.clone()), |route| route.confine(&self.context))
    }

    /// A worker that can be reached by this route only.
    fn offer(&self, route: Route) -> (Offer, Option<Worker>) {
        let made = route.confine(&self.context).and_then(|context| {
            let worker = context.worker()?;
            Ok((worker.address()?.to_string(), worker))
        });
        match made {
            Ok((address, worker)) => (Offer { route, address: Ok(address) }, Some(worker)),
            Err(error) => (Offer { route, address: Err(format!("{error:#}")) }, None),
        }
    }
}
