//! The side that does as it is asked: a child process, or `--listen` on another host. It serves one client.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::fd::AsFd;

use anyhow::{Result, anyhow, ensure};
use rucx::{Context, ErrorKind, Listener, Worker};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::connect::Method;
use super::control::ControlChannel;
use super::{Request, Route, RouteAddress, VERSION, socket_text};
use crate::measure::{Side, TestRun};

/// Serves the parent process, whose socket is standard input. The parent reports every error.
pub fn serve_parent(cpus: &[OsString]) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let cpus: Vec<_> = cpus.iter().filter_map(|cpu| cpu.to_str()?.parse().ok()).collect();
    let control = ControlChannel::Local(BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    let context = Context::with_config(crate::settings()?)?;
    // The log begins only now, since the parent has given the same warnings about the settings.
    let _ = context.config().init_logging();
    let _ = Server { control, listener: None, context, cpus: &cpus }.serve();
    Ok(())
}

/// Serves the first client that comes to `host`, or to any address.
pub fn listen(context: &Context, host: Option<&str>, port: u16, cpus: &[usize]) -> Result<()> {
    let worker = super::control_worker(context)?;
    let listener = match worker.listen(socket_text(host.unwrap_or("::"), port)?) {
        // The host may have no IPv6.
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
    Server {
        control: ControlChannel::Remote(endpoint),
        listener: Some(listener),
        context: context.clone(),
        cpus,
    }
    .serve()
}

struct Server<'a> {
    control: ControlChannel,
    listener: Option<Listener>,
    context: Context,
    cpus: &'a [usize],
}

impl Server<'_> {
    fn serve(mut self) -> Result<()> {
        let version = self.control.receive::<String>()??;
        let mismatch = || anyhow!("the server is rucx {VERSION}, the client {version:?}");
        self.control.report(if version == VERSION { Ok(()) } else { Err(mismatch()) })??;

        // An address can be connected to only while its worker lives.
        let mut _workers = Vec::new();
        loop {
            // The client sends an error if it gives up.
            match self.control.receive()?? {
                Request::Measure { test, route, client_id } => {
                    let context = test.check(1).and_then(|()| self.context_for(route.as_ref()));
                    let Ok(context) = self.control.report(context)? else { continue };
                    let method = self.listener.as_ref().zip(client_id);
                    let method =
                        method.map_or(Method::Addresses, |(listener, id)| Method::Accept(listener, id));
                    let (test, context, cpus) = (&test, &context, self.cpus);
                    let connect = method.connector(&mut self.control);
                    let run = TestRun { test, side: Side::Server, context, cpus, connect: &connect };
                    let outcome = run.run(&mut |_| ());
                    drop(connect);
                    let _reported = self.control.report(outcome)?;
                }
                Request::Addresses => {
                    let routes = Route::to_other_processes(&self.context).into_iter();
                    let addresses: Vec<_>;
                    (addresses, _workers) = routes.map(|route| self.worker_for(route)).unzip();
                    self.control.send(Ok(addresses))?;
                }
                Request::End => return Ok(()),
            }
        }
    }

    fn context_for(&self, route: Option<&Route>) -> Result<Context> {
        ensure!(
            !Route::to_other_processes(&self.context).is_empty(),
            "the settings leave no path to another process"
        );
        route.map_or_else(|| Ok(self.context.clone()), |route| route.restrict(&self.context))
    }

    /// A worker that can be reached by this route only.
    fn worker_for(&self, route: Route) -> (RouteAddress, Option<Worker>) {
        let made = route.restrict(&self.context).and_then(|context| {
            let worker = context.worker()?;
            Ok((worker.address()?.to_string(), worker))
        });
        match made {
            Ok((address, worker)) => (RouteAddress { route, address: Ok(address) }, Some(worker)),
            Err(error) => (RouteAddress { route, address: Err(format!("{error:#}")) }, None),
        }
    }
}
