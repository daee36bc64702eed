//! The channel on which two copies of the program agree what to do. A message is a JSON value or an error's text.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, ensure};
use rucx::Endpoint;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Tells these messages from those of another program that uses rucx.
const TAG: u64 = u64::from_be_bytes(*b"rucx cli");

pub enum ControlChannel {
    /// To a child process, and so independent of every transport.
    Local(BufReader<UnixStream>),
    /// Through a listener, and so under the protection of `SECRET`.
    Remote(Endpoint),
}

impl ControlChannel {
    pub fn send<T: Serialize>(&mut self, message: Result<T, String>) -> Result<()> {
        let text = serde_json::to_string(&message)? + "\n";
        match self {
            Self::Local(socket) => socket.get_mut().write_all(text.as_bytes()).map_err(anyhow::Error::from),
            Self::Remote(endpoint) => endpoint.send(TAG, text).wait().map(drop).map_err(anyhow::Error::from),
        }
        .context("the other side has gone")
    }

    /// Sends a step's value or error, and hands it back. It fails only if the control channel does.
    pub fn report<T>(&mut self, outcome: Result<T>) -> Result<Result<T>> {
        self.send(outcome.as_ref().map(drop).map_err(|error| format!("{error:#}")))?;
        Ok(outcome)
    }

    /// The outer error is the control channel's, and the inner one the other side's.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Result<T>> {
        let bytes = self.next().context("the other side has gone")?;
        let message: Result<T, String> =
            serde_json::from_slice(&bytes).context("the other side is garbled")?;
        Ok(message.map_err(|text| anyhow!("on the other side: {}", printable(&text))))
    }

    fn next(&mut self) -> Result<Vec<u8>> {
        match self {
            Self::Local(socket) => {
                let mut bytes = Vec::new();
                ensure!(socket.read_until(b'\n', &mut bytes)? > 0, "its process ended");
                Ok(bytes)
            }
            Self::Remote(endpoint) => Ok(endpoint.receive_message(TAG).wait()?.to_vec()),
        }
    }
}

/// `text` without control characters: it may come from the other side, and must not drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
