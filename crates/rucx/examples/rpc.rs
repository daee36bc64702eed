//! An echo service made of calls, on Tokio. A caller that is slow, or has given up, holds up no other.

use std::time::Duration;

use rucx::{Context, Endpoint, Result, SharedWorker};

const ECHO: u16 = 1;

async fn serve(worker: SharedWorker) -> Result<()> {
    loop {
        let call = worker.receive_call(ECHO).await?;
        let body = call.data().to_vec();
        call.reply(body)?;
    }
}

async fn echo(server: Endpoint, text: String) -> Result<String> {
    let reply = server.call(ECHO, text).timeout(Duration::from_secs(60)).await?;
    Ok(String::from_utf8_lossy(&reply).into_owned())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Context::new()?;
    let (server, client) = (context.tokio_worker()?, context.tokio_worker()?);
    let to_server = client.connect(server.address()?)?;
    tokio::spawn(serve(server));

    let call = |number| tokio::spawn(echo(to_server.clone(), format!("call {number}")));
    for reply in [call(1), call(2), call(3)] {
        println!("{}", reply.await??);
    }
    Ok(())
}
