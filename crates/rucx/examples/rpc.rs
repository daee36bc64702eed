//! An echo service made of active messages, on Tokio. A reply finds its caller by the tag in the header.

use rucx::{Context, Endpoint, Envelope, Result, SharedWorker};

const ECHO: u16 = 1;

async fn serve(worker: SharedWorker) -> Result<()> {
    loop {
        let mut call = worker.receive_active(ECHO).await?;
        let body = call.receive(vec![0; call.len()]).await?.buffer;
        if let (Some(caller), Ok(tag)) = (call.reply_to(), call.header().try_into()) {
            caller.send(u64::from_le_bytes(tag), body).detach()?;
        }
    }
}

async fn echo(server: Endpoint, tag: u64, text: String) -> Result<String> {
    server.send_active(Envelope::new(ECHO).header(&tag.to_le_bytes()).reply(), text).await?;
    let reply = server.receive_message(tag).await?;
    Ok(String::from_utf8_lossy(&reply).into_owned())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Context::new()?;
    let (server, client) = (context.tokio_worker()?, context.tokio_worker()?);
    let to_server = client.connect(server.address()?)?;
    tokio::spawn(serve(server));

    let call = |tag| tokio::spawn(echo(to_server.clone(), tag, format!("call {tag}")));
    for reply in [call(1), call(2), call(3)] {
        println!("{}", reply.await??);
    }
    Ok(())
}
