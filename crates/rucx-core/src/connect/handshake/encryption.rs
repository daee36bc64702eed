//! Agreeing on encryption, and starting it.
//!
//! Each greeting says what its sender wants, and every proof covers both greetings, so nobody can change that unseen.
//! TLS starts only after the `Hello` has been proved, so that a stranger costs no key exchange.

use super::{Handshake, Hello, Medium, Verdict};
use crate::config::Encryption;
use crate::connect::ContextShared;
use crate::connect::race::within;
use crate::{Config, Error, ErrorKind, Result};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-rucx handshake";

/// The bits of a greeting's wish. With neither, its sender does as the other likes.
const WANTS: u8 = 1;
const REFUSES: u8 = 2;

/// What a side with these settings wishes. It counts only over TCP.
pub(super) fn wish(config: &Config) -> u8 {
    match config.encryption {
        Encryption::Off => REFUSES,
        Encryption::Auto if config.secret.is_none() => 0,
        Encryption::Auto | Encryption::Required => WANTS,
    }
}

pub(super) fn disagreement() -> Error {
    Error::new(ErrorKind::AccessDenied, "one side wants encryption, and the other has ENCRYPTION=off")
}

impl Handshake {
    fn wishes(&self) -> u8 {
        if self.channel.medium == Medium::Tcp {
            self.greetings[0].encryption | self.greetings[1].encryption
        } else {
            0
        }
    }

    pub(super) fn awaits_encryption(&self) -> bool {
        self.wishes() & WANTS != 0 && self.channel.tls.is_none()
    }

    /// Sends the dialler's first record over a network. All that follows is encrypted, if either side wants that.
    pub async fn send_hello(&mut self, context: &ContextShared, hello: Hello, sections: &[u8]) -> Result<()> {
        self.send(hello, sections)?;
        if self.wishes() & WANTS == 0 {
            return Ok(());
        }
        self.expect_encrypt().await?;
        if self.wishes() & REFUSES != 0 {
            return Err(disagreement());
        }
        self.start_tls(context).await?;
        self.send_verdict(Verdict::Encrypt)
    }

    /// The acceptor's part, once it has found the `Hello` proven.
    pub async fn encrypt_if_wanted(&mut self, context: &ContextShared) -> Result<()> {
        if self.wishes() & WANTS == 0 {
            return Ok(());
        }
        if self.wishes() & REFUSES != 0 {
            let (peer, error) = (self.channel.remote().map(|peer| peer.ip().to_string()), disagreement());
            tracing::warn!("refused a peer at {}: {error}", peer.unwrap_or_default());
            return self.send_verdict(Verdict::Unencrypted).and(Err(error));
        }
        self.send_verdict(Verdict::Encrypt)?;
        // Somebody in the middle can pass a `Hello` on, so the caller has proved nothing until it answers within TLS.
        let start = async {
            self.start_tls(context).await?;
            self.expect_encrypt().await
        };
        within(context.config.connect_timeout, Box::pin(start)).await
    }

    async fn expect_encrypt(&mut self) -> Result<()> {
        match self.receive_answer().await?.fields.verdict {
            Verdict::Encrypt => Ok(()),
            verdict => Err(verdict.out_of_place()),
        }
    }

    async fn start_tls(&mut self, context: &ContextShared) -> Result<()> {
        let session = self.channel.start_tls(context.tls.start(self.is_dialler)?).await?;
        let binding =
            session.export_keying_material([0u8; 32], EXPORTER_LABEL, None).map_err(Error::protocol)?;
        self.key = blake3::keyed_hash(&self.key, &binding).into();
        Ok(())
    }
}
