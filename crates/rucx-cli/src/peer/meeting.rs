//! How the lanes of a test get their endpoints.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rucx::{Endpoint, EndpointOptions, Listener, Worker};

use super::line::Line;
use crate::measure::Meeting;

/// How long the server waits for a lane of its client to dial.
const TIMEOUT: Duration = Duration::from_secs(30);

pub enum Way<'a> {
    /// Swap the workers' addresses on the line.
    Addresses,
    /// Go through the server's listener, which needs only that one port, with this client id.
    Dial(&'a str, u64),
    Accept(&'a Listener, u64),
}

/// Pairs lanes in the order in which they come.
pub struct Usher<'a> {
    way: Way<'a>,
    /// The line, and the number of lanes so far.
    turn: Mutex<(&'a mut Line, u16)>,
}

impl<'a> Usher<'a> {
    pub fn new(line: &'a mut Line, way: Way<'a>) -> Self {
        Self { way, turn: Mutex::new((line, 0)) }
    }
}

impl Meeting for Usher<'_> {
    fn meet(&self, worker: Result<&Worker, &rucx::Error>) -> Result<(Endpoint, u16)> {
        let (line, count) = &mut *self.turn.lock().expect("meeting does not panic");
        let index = std::mem::replace(count, *count + 1);
        let worker = worker.map_err(Clone::clone);
        let ours = worker.clone().and_then(|worker| match self.way {
            Way::Addresses => Ok(worker.address()?.to_string()),
            _ => Ok(String::new()),
        });
        line.send(ours.as_ref().map_err(ToString::to_string))?;
        let theirs = line.receive::<String>()?;
        let (worker, _, theirs) = (worker?, ours?, theirs?);

        let endpoint = match self.way {
            Way::Addresses => worker.connect(theirs.parse::<rucx::Address>()?)?,
            Way::Dial(server, id) => worker.connect_with(server, EndpointOptions::new().client_id(id))?,
            Way::Accept(listener, id) => {
                let deadline = Instant::now() + TIMEOUT;
                loop {
                    let request = listener.request().deadline(deadline).wait();
                    let request = request.context("the client made no second connection")?;
                    if request.client_id() == Some(id) {
                        break worker.accept(request)?;
                    }
                    request.reject();
                }
            }
        };
        endpoint.connected().wait()?;
        Ok((endpoint, index))
    }
}
