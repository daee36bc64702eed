//! Sends a message from one buffer on a GPU to another.

use rucx::{Context, GpuBuffer, MemoryKind};

pub(crate) fn main() -> rucx::Result<()> {
    let context = Context::new()?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let to_bob = alice.connect(bob.address()?)?;

    let data = GpuBuffer::new(&context, 0, MemoryKind::Cuda, 1 << 20)?;
    data.write(0, b"hello")?;
    let receive = bob.receive(7, GpuBuffer::new(&context, 0, MemoryKind::Cuda, 1 << 20)?).start();
    to_bob.send(7, &data).wait()?;

    let mut start = [0; 5];
    receive.wait()?.buffer.read(0, &mut start)?;
    assert_eq!(&start, b"hello");
    Ok(())
}
