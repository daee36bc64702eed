//! The steady state allocates nothing for a message.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rucx::{Access, Envelope};

use crate::rig::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// rustls allocates for each record.
fn each_clear_pair(test: impl Fn(&Pair)) {
    each_transport(|transport| {
        if transport.name != "encrypted" {
            // A handover to the progress thread, which a busy machine brings about, makes queues deeper.
            test(&transport.pair_with(&[ONLY_IN_CALLS]));
        }
    });
}

/// Queues grow whenever timing makes them deeper than ever, so this looks for a whole run without any growth.
#[track_caller]
fn assert_steady(what: &str, mut round: impl FnMut()) {
    let mut run = || {
        let before = ALLOCATIONS.get();
        (0..40).for_each(|_| round());
        ALLOCATIONS.get() - before
    };
    assert!((0..20).any(|_| run() == 0), "{what}: {} allocations in 40 rounds", run());
}

#[test]
fn tagged_messages_allocate_nothing() {
    each_clear_pair(|pair| {
        for size in [8, 4000, 20_000, 600_000] {
            let (mut data, mut buffer) = (Some(vec![1; size]), Some(vec![0; size]));
            assert_steady(&format!("{size} bytes, expected"), || {
                let receive = pair.b().receive(1, buffer.take().unwrap()).start();
                pair.to_b.send(1, data.as_ref().unwrap()).wait().unwrap();
                buffer = Some(pair.b().block_on(receive).unwrap().buffer);
            });
            assert_steady(&format!("{size} bytes, unexpected"), || {
                let send = pair.to_b.send(1, data.take().unwrap()).start();
                pair.b().probe(1).wait().unwrap();
                pair.b().receive(1, buffer.as_mut().unwrap()).timeout(LONG).wait().unwrap();
                data = Some(send.wait().unwrap());
            });
        }
        assert_steady("receive_message", || {
            pair.to_b.send(1, "hello").wait().unwrap();
            pair.b().receive_message(1).wait().unwrap();
        });
    });
}

#[test]
fn active_messages_and_streams_allocate_nothing() {
    each_clear_pair(|pair| {
        pair.b().set_handler(1, |call| {
            call.reply_to().unwrap().send_active(2, &call.data().unwrap()).wait().map(drop).unwrap()
        });
        assert_steady("a call and its reply", || {
            pair.to_b.send_active(Envelope::new(1).header(b"header").reply(), "hello").wait().unwrap();
            pair.until(|| pair.a.receive_active(2).now().unwrap().is_some());
        });
        assert_steady("a stream", || {
            pair.to_b.write("hello").wait().unwrap();
            pair.to_a.read_exact(&mut [0; 2]).wait().unwrap();
            pair.to_a.read(&mut [0; 8]).wait().unwrap();
        });
    });
}

#[test]
fn remote_accesses_allocate_nothing() {
    each_clear_pair(|pair| {
        let allocated = pair.b().context().allocate(64, Access::ReadWrite).unwrap();
        let registered = pair.b().context().register(vec![0; 64], Access::ReadWrite).unwrap();
        for key in [allocated.key(), registered.key()] {
            assert_steady("put, atomic, get and flush", || {
                pair.to_b.put(&key, 0, &[1; 8]).wait().unwrap();
                pair.to_b.fetch_add(&key, 8, 1_u64).wait().unwrap();
                pair.to_b.get(&key, 0, &mut [0; 8]).wait().unwrap();
                pair.to_b.flush().wait().unwrap();
            });
        }
    });
}
