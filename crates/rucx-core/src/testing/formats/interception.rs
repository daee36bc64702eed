//! Somebody in the middle who speaks TLS to each side.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rucx::{Config, Context, ErrorKind};
use rustls::{Connection, Stream};

use super::peer::TIMEOUT;
use crate::connect::TlsConfigs;

fn pass_record(from: &mut impl Read, to: &mut impl Write) {
    let mut record = vec![0; 2];
    from.read_exact(&mut record).unwrap();
    record.resize(2 + usize::from(u16::from_le_bytes([record[0], record[1]])), 0);
    from.read_exact(&mut record[2..]).and_then(|()| to.write_all(&record)).and_then(|()| to.flush()).unwrap();
}

#[test]
fn a_proof_from_one_tls_session_does_not_hold_in_another() {
    let config = Config::default().with("TLS", "tcp").and_then(|config| config.with("SECRET", "open sesame"));
    let worker =
        Context::with_config(config.unwrap().with("NET_DEVICES", "lo").unwrap()).unwrap().worker().unwrap();
    let (listener, middle) =
        (worker.listen("127.0.0.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = worker.connect(middle.local_addr().unwrap()).unwrap();
    let (mut client, mut server) =
        (middle.accept().unwrap().0, TcpStream::connect(listener.local_address()).unwrap());
    for (mut from, mut to) in [(&client, &server), (&server, &client)] {
        from.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut greeting = [0; 32];
        from.read_exact(&mut greeting).and_then(|()| to.write_all(&greeting)).unwrap();
    }
    pass_record(&mut client, &mut server);
    pass_record(&mut server, &mut client);

    let sessions = [false, true].map(|is_dialler| *TlsConfigs::default().start(is_dialler).unwrap());
    let [Connection::Server(mut as_server), Connection::Client(mut as_client)] = sessions else {
        unreachable!()
    };
    let mut to_server = Stream::new(&mut as_client, &mut server);
    pass_record(&mut Stream::new(&mut as_server, &mut client), &mut to_server);
    // An honest client would be told that it is queued.
    assert!(!matches!(to_server.read(&mut [0]), Ok(1)));
    drop(client);
    assert_eq!(endpoint.connected().wait().unwrap_err().kind(), ErrorKind::Refused);
}
