//! A real worker on the loopback device, against a peer that has the secrets and says anything.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::peer::{GREETING, Peer, TIMEOUT, token_and_port};
use crate::codec::{Fields, push_section};
use crate::{Config, Context};
use crate::{Destination, EndpointId, EndpointOptions, Engine, Event, Selector, WorkerOptions};

/// The bits of the first byte. With neither of the first two, the peer calls the worker's own port.
const CALLS_LISTENER: u8 = 1;
const IS_CALLED: u8 = 2;
const OWN_GREETING: u8 = 4;
/// The first record names the real worker, or the second holds a sound address.
const MAKES_SENSE: u8 = 8;

struct Bench {
    engine: Engine,
    listener: SocketAddr,
    mock: TcpListener,
    endpoints: Vec<EndpointId>,
}

thread_local! {
    static BENCH: RefCell<Bench> = RefCell::new(Bench::new());
}

fn tcp_context() -> Context {
    let config = Config::default().with("TLS", "tcp").and_then(|config| config.with("NET_DEVICES", "lo"));
    Context::with_config(config.unwrap()).unwrap()
}

/// Plays the bytes to a worker: a byte of choices, records with a byte of length each until an empty one, and
/// then whatever is left. The worker must hang up once its peer has.
pub fn handshake(bytes: &[u8]) {
    // An address of the fuzzer's making would send the worker to other hosts.
    if !bytes.windows(4).any(|window| window == b"rucA") {
        BENCH.with_borrow_mut(|bench| bench.play(Fields(&bytes[..bytes.len().min(20_000)])));
    }
}

impl Bench {
    fn new() -> Self {
        let mut engine = Engine::new(&tcp_context(), WorkerOptions::default()).unwrap();
        let anywhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let (_, listener) = engine.listen(anywhere).unwrap();
        Self { engine, listener, mock: TcpListener::bind(anywhere).unwrap(), endpoints: Vec::new() }
    }

    fn play(&mut self, mut script: Fields<'_>) {
        let (choices, address) = (script.u8().unwrap_or(0), self.engine.address().unwrap());
        let (token, port) = token_and_port(address.as_bytes());
        let (socket, secret) = if choices & IS_CALLED != 0 {
            let to = Destination::Socket(self.mock.local_addr().unwrap());
            self.endpoints.push(self.engine.connect(to, EndpointOptions::default()).unwrap());
            (self.mock.accept().map(|(socket, _)| socket), &[][..])
        } else if choices & CALLS_LISTENER != 0 {
            (TcpStream::connect(self.listener), &[][..])
        } else {
            (TcpStream::connect((Ipv4Addr::LOCALHOST, port)), token)
        };
        let socket = socket.unwrap();
        // Otherwise the ports run out.
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
        let greeting = (choices & OWN_GREETING != 0).then(|| script.array()).flatten().unwrap_or(*GREETING);
        // The worker may hang up at any point.
        if let Ok(mut peer) = Peer::greet(socket, choices & IS_CALLED == 0, &greeting, secret) {
            let _ = self.speak(&mut peer, choices, script);
            self.await_hang_up(&mut peer.socket);
        }
        self.endpoints.drain(..).for_each(|id| self.engine.abort(id));
    }

    fn speak(&self, peer: &mut Peer, choices: u8, mut script: Fields<'_>) -> io::Result<()> {
        for index in 0..4 {
            let record =
                script.u8().filter(|&length| length > 0).and_then(|length| script.bytes(length.into()));
            let Some(mut record) = record.map(Vec::from) else { break };
            match (index, choices & (MAKES_SENSE | IS_CALLED)) {
                (0, MAKES_SENSE) if record.len() >= 16 => {
                    record[8..16].copy_from_slice(&self.engine.id().to_le_bytes())
                }
                (1, both) if both == MAKES_SENSE | IS_CALLED => {
                    record.resize(22, 0);
                    push_section(&mut record, 1, &super::wrap(b"rucA", &[1; 40]));
                }
                _ => {}
            }
            peer.send(&record)?;
        }
        peer.socket.write_all(script.0)
    }

    fn await_hang_up(&mut self, socket: &mut TcpStream) {
        let _ = socket.shutdown(Shutdown::Write);
        socket.set_read_timeout(Some(Duration::from_micros(200))).unwrap();
        let start = Instant::now();
        loop {
            self.serve();
            match socket.read(&mut [0; 4096]) {
                Ok(0) => return,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return,
                _ => assert!(start.elapsed() < TIMEOUT, "the worker does not hang up"),
            }
            // A client may say that its link comes by another way, and is then waited for.
            if start.elapsed() > Duration::from_millis(100) {
                self.endpoints.drain(..).for_each(|id| self.engine.abort(id));
            }
        }
    }

    fn serve(&mut self) {
        let engine = &mut self.engine;
        engine.progress();
        while let Some(event) = engine.next_event() {
            match event {
                Event::Request => {
                    let (_, request) = engine.take_request().unwrap();
                    self.endpoints.extend(engine.accept(*request, EndpointOptions::default()))
                }
                Event::Active(message) => {
                    let reply = message.reply;
                    engine.discard(message.into_payload(), None);
                    reply.into_iter().for_each(|id| engine.return_endpoint(id));
                }
                _ => {}
            }
        }
        while let Some(message) = engine.claim(Selector { tag: 0, mask: 0, from: None }) {
            engine.discard(message.payload, None);
        }
    }
}
