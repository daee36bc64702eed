//! What encryption costs: latency beside clear TCP, and bandwidth beside a bare rustls stream, in alternating slices
//! between two threads. `bench/encryption` runs it, with a certificate for that stream.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use rucx::{Config, Context, Endpoint, Worker};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConfig, ServerConnection,
    StreamOwned,
};

const SLICES: usize = 31;
const MIB: usize = 1 << 20;

/// One end of a connection.
trait End: Send {
    fn send(&mut self, bytes: &[u8]);
    fn receive(&mut self, room: &mut [u8]);
}

impl End for (Worker, Endpoint) {
    fn send(&mut self, bytes: &[u8]) {
        self.1.send(1, bytes).wait().unwrap();
    }

    fn receive(&mut self, room: &mut [u8]) {
        self.0.receive(1, room).wait().unwrap();
    }
}

impl<C: Send + DerefMut + Deref<Target = ConnectionCommon<S>>, S: rustls::SideData> End
    for StreamOwned<C, TcpStream>
{
    fn send(&mut self, bytes: &[u8]) {
        self.write_all(bytes).and_then(|()| self.flush()).unwrap();
    }

    fn receive(&mut self, room: &mut [u8]) {
        self.read_exact(room).unwrap();
    }
}

type Ends = [Box<dyn End>; 2];

fn over_rucx(encryption: &str) -> Ends {
    let settings =
        [("TLS", "tcp"), ("NET_DEVICES", "lo"), ("SECRET", "for a benchmark"), ("ENCRYPTION", encryption)];
    let config = settings
        .iter()
        .try_fold(Config::default(), |config, (name, value)| config.with(name, value))
        .unwrap();
    let [a, b] = [(); 2].map(|()| Context::with_config(config.clone()).unwrap().worker().unwrap());
    let [to_b, to_a] = [(&a, &b), (&b, &a)].map(|(from, to)| from.connect(to.address().unwrap()).unwrap());
    [Box::new((a, to_b)), Box::new((b, to_a))]
}

/// With the cipher that rucx uses.
fn over_bare_rustls(folder: &str) -> Ends {
    #[expect(deprecated, reason = "it is the provider that rucx uses")]
    let all = ring::default_provider();
    let provider =
        Arc::new(CryptoProvider { cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256], ..all });
    let certificate = CertificateDer::from_pem_file(format!("{folder}/certificate.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(format!("{folder}/key.pem")).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let client =
        ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots).with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let server = server.with_no_client_auth().with_single_cert(vec![certificate], key).unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sockets = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    sockets.iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    let [first, second] = sockets;
    [
        Box::new(StreamOwned::new(
            ClientConnection::new(client.into(), "localhost".try_into().unwrap()).unwrap(),
            first,
        )),
        Box::new(StreamOwned::new(ServerConnection::new(server.into()).unwrap(), second)),
    ]
}

/// The seconds a message, for `rounds` of `burst` messages one way and a short answer.
fn slice([first, second]: &mut Ends, length: usize, burst: usize, rounds: usize) -> f64 {
    let (data, mut room, start) = (vec![7; length], vec![0; length], Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..rounds {
                (0..burst).for_each(|_| second.receive(&mut room));
                second.send(&[0; 8]);
            }
        });
        for _ in 0..rounds {
            (0..burst).for_each(|_| first.send(&data));
            first.receive(&mut [0; 8]);
        }
    });
    start.elapsed().as_secs_f64() / (burst * rounds) as f64
}

/// The times of the pair of slices with the median ratio.
fn compare(mut sides: [Ends; 2], length: usize, burst: usize, rounds: usize) -> [f64; 2] {
    let mut pairs: Vec<_> =
        (0..SLICES).map(|_| sides.each_mut().map(|ends| slice(ends, length, burst, rounds))).collect();
    pairs.sort_by(|[a, b], [c, d]| (a / b).total_cmp(&(c / d)));
    pairs[SLICES / 2]
}

fn main() {
    let folder = std::env::var("CERTIFICATE_FOLDER").expect("bench/encryption runs this");
    let [encrypted, clear] =
        compare([over_rucx("auto"), over_rucx("off")], 8, 1, 2000).map(|round| round / 2.0 * 1e6);
    println!(
        "8 B latency: {encrypted:.2} µs, clear {clear:.2} µs: {:.2} times (goal: at most 1.15)",
        encrypted / clear
    );
    let [ours, bare] = compare([over_rucx("auto"), over_bare_rustls(&folder)], MIB, 64, 1)
        .map(|time| MIB as f64 / time / 1e9);
    println!(
        "1 MiB bandwidth: {ours:.2} GB/s, bare rustls {bare:.2} GB/s: {:.2} times (goal: at least 0.9)",
        ours / bare
    );
}
