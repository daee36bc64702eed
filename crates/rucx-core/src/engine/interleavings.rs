//! The lock, in every order in which two threads' loads and stores could be seen.

use std::rc::Rc;

use super::lock::Lock;
use crate::sys::modelled::{explore, race, touch};

static GUARDED: [u8; 1] = [0];

fn use_twice(lock: &Lock) {
    let outer = lock.enter();
    drop((lock.enter(), touch(&GUARDED, true)));
    touch(&GUARDED, true);
    drop(outer);
    let _again = lock.enter();
    touch(&GUARDED, true);
}

#[test]
fn one_thread_at_a_time_is_inside_while_the_bias_is_earned_held_and_withdrawn() {
    for earlier_entries in [0, 62, 63, 64] {
        explore(move || {
            let lock = Rc::new(Lock::default());
            (0..earlier_entries).for_each(|_| drop(lock.enter()));
            let shared = lock.clone();
            race(|| use_twice(&lock), move || drop((shared.enter(), touch(&GUARDED, true))));
        });
    }
}
