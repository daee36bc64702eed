//! Two peers, in every order in which their loads and stores could be seen. `.ci/steps/25-loom` looks deeper.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::cma::{Call, TransferClaim, TransferState, TransferTable};
use super::link::Peer;
use super::polling::RINGS_TO_BE_POLLED;
use super::segment::{Segment, Side};
use super::tests::{Party, fall_asleep, parties};
use crate::memory::DirectPeer;
use crate::sys::modelled::{explore, race, touch};
use crate::testing::link::traffic::Collector;
use crate::transport::{PollScope, Polling, Sent, Timing, Transport};
use crate::{Buffer, Delivery, Engine, Selector, Started, Token};

const ANY: Selector = Selector { tag: 0, mask: 0, from: None };
/// Before this many messages a link rings the doorbell, is about to be polled, and is polled.
const WARM_UPS: [u32; 3] = [1, RINGS_TO_BE_POLLED - 1, RINGS_TO_BE_POLLED + 1];

impl Party {
    fn send(&mut self, length: usize) -> bool {
        self.engine.try_send_tag(self.endpoint, 1, &vec![0; length]).is_ok()
    }

    fn receive_all(&mut self) -> usize {
        std::iter::from_fn(|| self.engine.claim(ANY)).count()
    }

    /// Returns whether the ring took the frame.
    fn write(&mut self, number: u8, length: usize) -> bool {
        let fill = |frame: &mut [u8]| {
            touch(frame, true);
            frame.fill(number);
        };
        self.engine.transports().send(self.link, number, length, Timing::Now, fill) == Sent::Gone
    }

    fn read(&mut self, collector: &mut Collector) {
        self.engine.transports().poll(collector, PollScope::Usual);
    }

    /// Does what the service thread does once the other side's stores have had time to arrive.
    fn recheck(&mut self) {
        let rechecks = &self.engine.transports().shm.rechecks;
        rechecks.check(rechecks.take().unwrap_or_default());
    }
}

fn warmed_up(messages: u32) -> [Party; 2] {
    let mut parties = parties(None);
    for _ in 0..messages {
        for from in 0..2 {
            assert!(parties[from].send(8));
            parties[1 - from].engine.progress();
            assert_eq!(parties[1 - from].receive_all(), 1);
        }
    }
    parties
}

fn is_woken(engine: &Engine) -> bool {
    rustix::event::poll(&mut [PollFd::new(&engine.as_fd(), PollFlags::IN)], Some(&Timespec::default()))
        == Ok(1)
}

fn assert_whole_and_in_order(collector: &Collector, count: u8) {
    assert!(collector.frames.iter().map(|(kind, _)| *kind).eq(0..count));
    assert!(collector.frames.iter().all(|(kind, bytes)| bytes.iter().all(|byte| byte == kind)));
}

#[test]
fn a_record_is_read_only_once_it_is_written_and_overwritten_only_once_it_is_read() {
    // Two of these fill a quiet ring, so the third takes the place of the first.
    const LENGTH: usize = 1500;
    for warm_up in [0, WARM_UPS[2]] {
        explore(move || {
            let [mut writer, mut reader] = warmed_up(warm_up);
            writer.engine.transports().shm.ring_budget.0 = 0;
            let (mut collector, mut written) = (Collector::default(), 0);
            let mut write = move |party: &mut Party| {
                (0..4).for_each(|_| written += u8::from(party.write(written, LENGTH)));
                written
            };
            let (written, _writer) = race(
                || (0..2).for_each(|_| reader.read(&mut collector)),
                move || (write(&mut writer), writer),
            );
            (0..2).for_each(|_| reader.read(&mut collector));
            assert_whole_and_in_order(&collector, written);
        });
    }
}

#[test]
fn small_records_can_cross() {
    explore(|| {
        let [mut here, mut there] = warmed_up(WARM_UPS[2]);
        let exchange = |party: &mut Party, collector: &mut Collector| {
            for number in 0..2 {
                assert!(party.write(number, 16));
                party.read(collector);
            }
        };
        let (mut ours, mut theirs) = (Collector::default(), Collector::default());
        let (mut there, mut theirs) = race(
            || exchange(&mut here, &mut ours),
            move || (exchange(&mut there, &mut theirs), (there, theirs)).1,
        );
        for (party, collector) in [(&mut here, &mut ours), (&mut there, &mut theirs)] {
            (0..2).for_each(|_| party.read(collector));
            assert_whole_and_in_order(collector, 2);
        }
    });
}

#[test]
fn a_worker_that_falls_asleep_has_every_message_or_is_woken() {
    for warm_up in WARM_UPS {
        explore(move || {
            let [mut sender, mut sleeper] = warmed_up(warm_up);
            let sleep = || {
                sleeper.engine.progress();
                fall_asleep(&mut sleeper.engine);
            };
            let _sender = race(sleep, move || (assert!(sender.send(8) && sender.send(100)), sender));
            sleeper.recheck();
            assert!(sleeper.receive_all() == 2 || is_woken(&sleeper.engine));
        });
    }
}

#[test]
fn a_worker_that_falls_asleep_is_not_woken_for_nothing() {
    let [_sender, mut sleeper] = warmed_up(WARM_UPS[2]);
    assert!(sleeper.engine.transports().shm.polling() == Polling::Memory);
    fall_asleep(&mut sleeper.engine);
    sleeper.recheck();
    assert!(!is_woken(&sleeper.engine));
}

#[test]
fn a_link_that_goes_quiet_loses_no_message() {
    explore(|| {
        let [mut sender, mut receiver] = warmed_up(WARM_UPS[2]);
        receiver.engine.transports().shm.trim();
        let _sender =
            race(|| receiver.engine.transports().shm.trim(), move || (assert!(sender.send(8)), sender));
        assert!(receiver.engine.transports().shm.polling() == Polling::Idle);
        receiver.recheck();
        receiver.engine.progress();
        assert_eq!(receiver.receive_all(), 1);
    });
}

#[test]
fn a_writer_that_falls_asleep_at_a_full_ring_is_woken_when_there_is_room() {
    static DATA: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 1500]);
    for warm_up in [WARM_UPS[0], WARM_UPS[2]] {
        explore(move || {
            let [mut writer, mut reader] = warmed_up(warm_up);
            writer.engine.transports().shm.ring_budget.0 = 0;
            while writer.send(DATA.len()) {}
            let data = Buffer::from(crate::buffer::Pool::default().copy_of(&DATA).unwrap());
            assert_eq!(
                writer.engine.send_tag(writer.endpoint, 2, data, Delivery::Eager, Token(0)).unwrap(),
                Started::Pending
            );
            let mut reader =
                race(|| fall_asleep(&mut writer.engine), move || (reader.engine.progress(), reader).1);
            while reader.engine.progress() {}
            assert!(writer.engine.counters().pending_sends == 0 || is_woken(&writer.engine));
        });
    }
}

#[test]
fn a_signal_keeps_a_worker_from_its_sleep_or_ends_it() {
    explore(|| {
        let [mut sleeper, _other] = warmed_up(0);
        let (signal, mut sleeps) = (sleeper.engine.signal(), false);
        fall_asleep(&mut sleeper.engine);
        race(|| sleeps = sleeper.engine.arm(), move || signal.raise());
        assert!(!sleeps || is_woken(&sleeper.engine));
    });
}

#[test]
fn a_control_event_keeps_a_worker_from_its_sleep_or_ends_it() {
    explore(|| {
        let [mut sleeper, _other] = warmed_up(0);
        let (doorbell, mut sleeps) = (sleeper.engine.transports().shm.doorbell.clone(), false);
        fall_asleep(&mut sleeper.engine);
        sleeper.engine.transports().stay_awake();
        race(
            || sleeps = sleeper.engine.arm(),
            move || {
                if doorbell.announce_event() {
                    doorbell.wake();
                }
            },
        );
        assert!(!sleeps || is_woken(&sleeper.engine));
    });
}

#[test]
fn a_transfer_is_withdrawn_or_taken_and_then_each_chunk_is_copied_once() {
    static DATA: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 3 << 19]);
    for write_fails in [false, true] {
        explore(move || {
            let (half, _) = Segment::private().unwrap().halves(Side::Dialer);
            let (table, copied) = (TransferTable::new(half.clone()), Rc::new(Cell::new(0)));
            let source = table.open(&DATA).unwrap();
            let (number, by_sender, mut taken) = (source.id, copied.clone(), false);
            let receive = || {
                let Some(claim) = TransferClaim::take(&half, number, DATA.len()) else { return };
                while claim.state() != TransferState::Finished {
                    match claim.next_chunk() {
                        Some(range) => copied.set(copied.get() + range.len()),
                        None => crate::sys::sync::yield_now(),
                    }
                }
                // The buffer goes back to its owner now.
                touch(&DATA, true);
                assert_eq!(copied.get(), DATA.len());
                taken = true;
            };
            let send = move || {
                let withdrawn = source.withdraw();
                if let Some((_, bytes)) = table.start_writing(number) {
                    touch(&DATA, true);
                    by_sender.set(by_sender.get() + if write_fails { 0 } else { bytes.length });
                    table.end_writing(number, !write_fails);
                }
                (withdrawn, source)
            };
            let (withdrawn, _source) = race(receive, send);
            assert_ne!(withdrawn, taken);
        });
    }
}

#[test]
fn an_initiator_finds_the_region_closed_or_has_its_call_revoked() {
    const REGION: u64 = 7;
    explore(|| {
        let [mut initiator, mut target] = parties(None);
        let [here, there] =
            [&mut initiator, &mut target].map(|party| match &party.engine.transports().shm.links[0].peer {
                Peer::Remote { handle, .. } => handle.clone(),
                Peer::Loopback(_) => unreachable!(),
            });
        there.initiator.admit(1);
        let close = || {
            there.initiator.announce_epoch(2);
            there.initiator.try_revoke(REGION);
        };
        // The initiator is stopped just before its call.
        let believes_open = race(close, move || {
            std::mem::forget(Call::announce(&here.outgoing, REGION));
            here.outgoing.epoch.load(SeqCst) == 1
        });
        assert!(!believes_open || there.initiator.half.list().is_revoked());
    });
}
