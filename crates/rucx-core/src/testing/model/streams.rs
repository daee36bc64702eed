//! The model's streams: what is read is what was written and not cancelled, in order.

use super::World;
use super::operations::{Operation, What, noise};
use crate::{EndpointId, StreamRead};

#[derive(Default)]
pub(super) struct Reader {
    /// The index of the first write that has not been read to its end, or of any operation before it.
    write: usize,
    offset: usize,
    /// A look found nothing, and no event has said since that there is something.
    asleep: bool,
}

impl World {
    pub(super) fn write(&mut self, end: usize) {
        let length = self.any_length();
        let index = self.record(end, What::Write, length, self.place(end));
        self.start(index, |engine, id, data, token| engine.send_stream(id, data, token));
    }

    pub(super) fn read(&mut self, end: usize) {
        let (unit, length) = (self.dice.pick(&[1, 1, 8]), self.any_length());
        if self.dice.one_in(3) {
            self.try_read(end, length.max(1));
            return;
        }
        let until = self.dice.pick(&[StreamRead::All, StreamRead::Available { unit }]);
        let index = self.record(end, What::Read(until), length / unit * unit, self.place(end));
        self.start(index, |engine, id, buffer, token| engine.receive_stream(id, buffer, until, token));
    }

    fn try_read(&mut self, end: usize, length: usize) -> bool {
        let (id, mut room) = (self.ends[end].id, vec![0; length]);
        let result = self.engine(end).try_read_stream(id, &mut room);
        self.ends[end].reader.asleep = matches!(result, Ok(None));
        let Ok(Some(count)) = result else { return false };
        self.check_bytes(end, &room[..count]);
        true
    }

    pub(super) fn handle_readable(&mut self, worker: usize, id: EndpointId) {
        let end = self.end_of(worker, id);
        self.ends[end].reader.asleep = false;
    }

    pub(super) fn check_readers_were_told(&mut self) {
        for end in 0..self.ends.len() {
            let id = self.ends[end].id;
            let available = self.engine(end).stream_available(id).unwrap_or(0);
            assert!(available == 0 || !self.ends[end].reader.asleep, "end {end} was not told of its bytes");
        }
    }

    /// Reads all that has come. Returns whether there was anything.
    pub(super) fn drain_streams(&mut self) -> bool {
        (0..self.ends.len()).fold(false, |any, end| self.try_read(end, 1 << 20) | any)
    }

    pub(super) fn check_read(&mut self, index: usize, until: StreamRead, count: usize) {
        let read = &self.operations[index];
        match until {
            StreamRead::All => assert_eq!(count, read.length),
            StreamRead::Available { unit } => {
                assert!(count.is_multiple_of(unit) && (count > 0 || read.length == 0))
            }
        }
        let (end, bytes) = (read.end, read.memory[..count].to_vec());
        self.check_bytes(end, &bytes);
    }

    fn check_bytes(&mut self, end: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() && !self.is_forged(end) {
            let Reader { write, offset, .. } = self.ends[end].reader;
            let next = self.unread(end).next().expect("more was read than written");
            let offset = if next.index == write { offset } else { 0 };
            let count = bytes.len().min(next.length - offset);
            assert!(
                bytes[..count] == noise(next.index, next.length)[offset..][..count],
                "{next:?} was misread"
            );
            let place = if offset + count == next.length {
                (next.index + 1, 0)
            } else {
                (next.index, offset + count)
            };
            (self.ends[end].reader.write, self.ends[end].reader.offset) = place;
            bytes = &bytes[count..];
        }
    }

    fn unread(&self, end: usize) -> impl Iterator<Item = &Operation> {
        self.operations[self.ends[end].reader.write..].iter().filter(move |write| {
            write.end == end ^ 1 && matches!(write.what, What::Write) && write.length > 0 && !write.cancelled
        })
    }

    pub(super) fn check_streams(&mut self) {
        // Reads that wait hold bytes, which they give back.
        for index in (0..self.operations.len()).rev() {
            let read = &self.operations[index];
            if matches!(read.what, What::Read(_)) && read.is_pending() {
                assert!(self.cancel(index), "read {index} cannot be cancelled");
            }
        }
        self.check_readers_were_told();
        while self.drain_streams() {}
        for end in (0..self.ends.len()).filter(|&end| self.is_welcome(end ^ 1) && !self.ends[end].closed) {
            let lost = self.unread(end).next();
            assert!(lost.is_none(), "{lost:?} was lost");
        }
    }
}
