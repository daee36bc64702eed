//! Copies a file through an endpoint's stream.
//!
//! ```text
//! transfer receive 0.0.0.0:7000 copy.bin
//! transfer send server:7000 original.bin
//! ```

use std::fs::File;
use std::{env, io};

use rucx::Context;

fn receive(address: &str, path: &str) -> io::Result<()> {
    let mut file = File::create(path)?;
    let listener = Context::new()?.worker()?.listen(address)?;
    println!("listening at {}", listener.local_address());
    let sender = listener.accept().wait()?;
    let length = io::copy(&mut sender.stream(), &mut file)?;
    println!("received {length} bytes");
    Ok(())
}

fn send(address: &str, path: &str) -> io::Result<()> {
    let mut file = File::open(path)?;
    let receiver = Context::new()?.worker()?.connect(address)?;
    io::copy(&mut file, &mut receiver.stream())?;
    Ok(receiver.close().wait()?)
}

fn main() -> io::Result<()> {
    match &env::args().collect::<Vec<_>>()[1..] {
        [verb, address, path] if verb == "receive" => receive(address, path),
        [verb, address, path] if verb == "send" => send(address, path),
        _ => Err(io::Error::other("usage: transfer receive|send HOST:PORT FILE")),
    }
}
