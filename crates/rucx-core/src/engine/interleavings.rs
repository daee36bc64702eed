//! The lock, in every order in which two threads' loads and stores could be seen.

use std::cell::Cell;
use std::rc::Rc;

use super::lock::{Entry, Lock};
use crate::sys::modelled::{explore, race, touch};

static GUARDED: [u8; 1] = [0];

fn enter(lock: &Lock) -> Entry<'_> {
    lock.enter(|| lock.enter_by_mutex())
}

fn use_twice(lock: &Lock) {
    let outer = enter(lock);
    drop((enter(lock), touch(&GUARDED, true)));
    touch(&GUARDED, true);
    drop(outer);
    let _again = enter(lock);
    touch(&GUARDED, true);
}

#[test]
fn one_thread_at_a_time_is_inside_while_the_bias_is_earned_held_and_withdrawn() {
    for earlier_entries in [0, 62, 63, 64] {
        explore(move || {
            let lock = Rc::new(Lock::default());
            (0..earlier_entries).for_each(|_| drop(enter(&lock)));
            let shared = lock.clone();
            race(|| use_twice(&lock), move || drop((enter(&shared), touch(&GUARDED, true))));
        });
    }
}

#[test]
fn the_progress_thread_is_inside_alone_and_its_turn_is_noticed_once() {
    for earlier_entries in [0, 63, 64] {
        explore(move || {
            let (lock, noticed) = (Rc::new(Lock::default()), Cell::new(0));
            (0..earlier_entries).for_each(|_| drop(enter(&lock)));
            let call = || {
                let entry = enter(&lock);
                noticed.set(noticed.get() + usize::from(entry.follows_background));
                drop((enter(&lock), touch(&GUARDED, true)));
            };
            let shared = lock.clone();
            let attend = move || shared.enter_in_background().map(|_entry| touch(&GUARDED, true)).is_some();
            let attended = race(call, attend);
            call();
            assert_eq!(noticed.get(), usize::from(attended));
            assert_eq!(lock.enter_if_biased().is_some(), earlier_entries > 0, "the bias is kept");
        });
    }
}

#[test]
fn a_third_thread_waits_for_one_whose_bias_was_suspended_while_it_was_inside() {
    explore(|| {
        let lock = Rc::new(Lock::default());
        (0..64).for_each(|_| drop(enter(&lock)));
        let shared = lock.clone();
        race(
            || use_twice(&lock),
            move || {
                drop(shared.enter_in_background());
                drop((enter(&shared), touch(&GUARDED, true)));
            },
        );
    });
}
