//! Connects the threads of a test to the other side's, in the order in which they ask.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rucx::{Address, Endpoint, EndpointOptions, Listener, Worker};

use super::control::ControlChannel;
use crate::measure::Connect;

/// How long the server waits for a thread of its client to connect.
const TIMEOUT: Duration = Duration::from_secs(30);

pub enum Method<'a> {
    /// Exchange the workers' addresses on the control channel.
    Addresses,
    /// Go through the server's listener, which needs only that one port, with this client id.
    Dial(&'a str, u64),
    Accept(&'a Listener, u64),
}

impl<'a> Method<'a> {
    pub fn connector(self, control: &'a mut ControlChannel) -> Box<Connect<'a>> {
        // One thread connects at a time, so both sides count the same pairs.
        let shared = Mutex::new((control, 0));
        Box::new(move |worker| {
            let (control, count) = &mut *shared.lock().expect("connecting does not panic");
            let index = std::mem::replace(count, *count + 1);
            Ok((self.connect(control, worker.map_err(Clone::clone))?, index))
        })
    }

    fn connect(&self, control: &mut ControlChannel, worker: rucx::Result<&Worker>) -> Result<Endpoint> {
        let ours = worker.clone().and_then(|worker| match self {
            Self::Addresses => Ok(worker.address()?.to_string()),
            _ => Ok(String::new()),
        });
        // Both sides send and receive before either fails, or the channel would be out of step.
        control.send(ours.as_ref().map_err(ToString::to_string))?;
        let theirs = control.receive::<String>()?;
        let (worker, _, theirs) = (worker?, ours?, theirs?);

        let deadline = Instant::now() + TIMEOUT;
        let endpoint = match *self {
            Self::Addresses => worker.connect(theirs.parse::<Address>()?)?,
            Self::Dial(server, id) => worker.connect_with(server, EndpointOptions::new().client_id(id))?,
            Self::Accept(listener, id) => loop {
                let request = listener.request().deadline(deadline).wait();
                let request = request.context("the client made no second connection")?;
                if request.client_id() == Some(id) {
                    break worker.accept(request)?;
                }
                // Another client has found the port, and the server serves only one.
                request.reject();
            },
        };
        endpoint.connected().wait()?;
        Ok(endpoint)
    }
}
