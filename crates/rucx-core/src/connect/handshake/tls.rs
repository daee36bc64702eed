//! TLS 1.3 without certificates.
//!
//! The acceptor signs with a key that it has just made, and the dialler takes any. What tells each side whom it talks
//! to comes afterwards: the handshake's proofs then cover keying material of this very TLS session, which somebody in
//! the middle, with a session to each side, cannot make equal.

use std::sync::{Arc, OnceLock};

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{self as on_ring, cipher_suite};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, ServerConfig, ServerConnection,
    SignatureScheme,
};

use crate::{Error, ErrorKind, Result};

/// A context's settings for TLS, made at first need.
#[derive(Default)]
pub(crate) struct TlsConfigs {
    client: OnceLock<Arc<ClientConfig>>,
    server: OnceLock<Arc<ServerConfig>>,
}

impl TlsConfigs {
    pub fn start(&self, is_dialler: bool) -> Result<Box<Connection>> {
        let session = if is_dialler {
            self.client().map(Connection::from)
        } else {
            self.server().map(Connection::from)
        };
        let session =
            session.map_err(|error| Error::new(ErrorKind::Other, format!("cannot start TLS: {error}")))?;
        Ok(Box::new(session))
    }

    fn client(&self) -> Result<ClientConnection, rustls::Error> {
        let config = get_or_make(&self.client, || {
            let provider = provider();
            let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
            let builder = ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&rustls::version::TLS13])?;
            let mut config =
                builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
            config.resumption = Resumption::disabled();
            Ok(config)
        })?;
        ClientConnection::new(config, ServerName::from(std::net::Ipv4Addr::UNSPECIFIED))
    }

    fn server(&self) -> Result<ServerConnection, rustls::Error> {
        ServerConnection::new(get_or_make(&self.server, || {
            let (provider, pair) = (provider(), Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()));
            let pair = pair.map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
            let key = provider
                .key_provider
                .load_private_key(PrivatePkcs8KeyDer::from(pair.as_ref().to_vec()).into())?;
            let public = key.public_key().into_iter().map(|public| public.to_vec().into()).collect();
            let resolver = AlwaysResolvesServerRawPublicKeys::new(Arc::new(CertifiedKey::new(public, key)));
            let builder = ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&rustls::version::TLS13])?;
            let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(resolver));
            config.send_tls13_tickets = 0;
            Ok(config)
        })?)
    }
}

fn get_or_make<T>(
    known: &OnceLock<Arc<T>>,
    make: impl FnOnce() -> Result<T, rustls::Error>,
) -> Result<Arc<T>, rustls::Error> {
    match known.get() {
        Some(config) => Ok(config.clone()),
        // The first use of ring in a process looks at the processor, under a lock.
        None => crate::sys::fork::postpone(make).map(|config| known.get_or_init(|| Arc::new(config)).clone()),
    }
}

#[expect(
    deprecated,
    reason = "it has no post-quantum key exchange, but is small, and builds with a C compiler alone"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..on_ring::default_provider()
    })
}

#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
