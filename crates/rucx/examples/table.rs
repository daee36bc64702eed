//! A table of squares that a client reads by `get`. The server publishes a key, and then only waits.

use std::net::SocketAddr;
use std::thread;

use rucx::{Access, Context, Listener, RemoteKey, Result};

const KEY: u64 = 1;
const ROWS: usize = 1000;
const ROW: usize = size_of::<usize>();

fn serve(context: &Context, listener: &Listener) -> Result<()> {
    let table = context.allocate(ROWS * ROW, Access::ReadOnly)?;
    for row in 0..ROWS {
        table.write(row * ROW, &(row * row).to_le_bytes())?;
    }
    let client = listener.accept().wait()?;
    client.send(KEY, table.key().to_bytes()).wait()?;
    client.closed().wait()
}

fn look_up(server: SocketAddr, rows: &[usize]) -> Result<()> {
    let server = Context::new()?.worker()?.connect(server)?;
    let key = RemoteKey::from_bytes(&server.receive_message(KEY).wait()?)?;
    for row in rows {
        let mut square = [0; ROW];
        server.get(&key, row * ROW, &mut square).wait()?;
        println!("{row} squared is {}", usize::from_le_bytes(square));
    }
    server.close().wait()
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let listener = context.worker()?.listen("127.0.0.1:0")?;
    let address = listener.local_address();
    let client = thread::spawn(move || look_up(address, &[3, 12, 999]));
    serve(&context, &listener)?;
    client.join().expect("the client panicked")
}
