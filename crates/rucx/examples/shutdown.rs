//! A server that shuts down gracefully, on Tokio: it stops accepting, answers what it has taken, and closes each
//! connection within a time limit. A real one would stop on `tokio::signal::ctrl_c()`.

use std::time::Duration;

use rucx::{Context, Endpoint, ErrorKind, Listener, Result};
use tokio::sync::watch;
use tokio::task::JoinSet;

const JOB: u64 = 1;
/// How long a client gets to take what has been sent to it.
const GRACE: Duration = Duration::from_secs(10);

async fn serve(listener: Listener, mut stop: watch::Receiver<()>) -> Result<()> {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            client = listener.accept() => drop(clients.spawn(serve_client(client?, stop.clone()))),
            Some(_) = clients.join_next() => {}
            _ = stop.changed() => break,
        }
    }
    // This frees the port, and rejects the clients that are waiting.
    drop(listener);
    clients.join_all().await;
    Ok(())
}

async fn serve_client(client: Endpoint, mut stop: watch::Receiver<()>) {
    let work = async {
        loop {
            // `receive_message` takes nothing until it returns, so losing this race loses no message.
            let job = tokio::select! {
                job = client.receive_message(JOB) => job?,
                _ = stop.changed() => return client.close().timeout(GRACE).await,
            };
            client.send(JOB, job.to_ascii_uppercase()).timeout(GRACE).await?;
        }
    };
    if let Err(error) = work.await {
        client.abort();
        if error.kind() != ErrorKind::PeerClosed {
            eprintln!("{error}");
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Context::new()?;
    let listener = context.tokio_worker()?.listen("127.0.0.1:0")?;
    let to_server = context.tokio_worker()?.connect(listener.local_address())?;
    let (stop, stopping) = watch::channel(());
    let server = tokio::spawn(serve(listener, stopping));

    to_server.send(JOB, "one job").await?;
    println!("{}", String::from_utf8_lossy(&to_server.receive_message(JOB).await?));

    stop.send(())?;
    to_server.closed().await?;
    server.await??;
    println!("closed in good order");
    Ok(())
}
