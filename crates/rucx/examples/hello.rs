//! A first tagged message, between two processes.
//!
//! The program starts a second copy of itself, and gives it the worker's address as an argument.

use std::env;
use std::error::Error;
use std::process::Command;

const GREETING: u64 = 1;

fn main() -> Result<(), Box<dyn Error>> {
    let worker = rucx::Context::new()?.worker()?;

    if let Some(address) = env::args().nth(1) {
        let parent = worker.connect(address)?;
        parent.send(GREETING, "hello from the child").wait()?;
        parent.close().wait()?;
    } else {
        let mut child = Command::new(env::current_exe()?).arg(worker.address()?.to_string()).spawn()?;
        let message = worker.receive_message(GREETING).wait()?;
        println!("{}", String::from_utf8_lossy(&message));
        child.wait()?;
    }
    Ok(())
}
