//! Atomics that loom can take over, so that it checks the product's own code, in real shared memory.
//!
//! Each has the layout of the real one, and acts as that until [`race`] begins. From then on its address stands
//! for one of loom's. `LOOM_MAX_PREEMPTIONS` sets how deep the search goes.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, atomic};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64 as Word;
use rustix_futex_sync::lock_api;

/// Bytes this close together count as one place when races are looked for.
const GRAIN: usize = 32;

/// Loom's stand-ins. They are all made before the race, since making one counts as a write.
struct StandIns<T> {
    by_address: BTreeMap<usize, Rc<T>>,
    spare: Vec<Rc<T>>,
}

impl<T> StandIns<T> {
    fn new(make: impl Fn() -> T) -> Self {
        Self { by_address: BTreeMap::new(), spare: (0..24).map(|_| Rc::new(make())).collect() }
    }

    fn at(&mut self, address: usize) -> Rc<T> {
        self.by_address.entry(address).or_insert_with(|| self.spare.pop().expect("a spare stand-in")).clone()
    }
}

enum Phase {
    Outside,
    /// The last value of each atomic that has been used.
    Preparing(BTreeMap<usize, u64>),
    Racing {
        words: StandIns<Word>,
        places: StandIns<UnsafeCell<()>>,
        cores: Rc<[Word; 2]>,
    },
}

thread_local! {
    // Loom's threads take turns on one real thread.
    static PHASE: RefCell<Phase> = const { RefCell::new(Phase::Outside) };
}

loom::thread_local! {
    static CORE: Cell<usize> = Cell::new(0);
}

fn spawn<R: 'static>(body: impl FnOnce() -> R + 'static) -> impl FnOnce() -> R {
    struct OnOneThread<T>(T);
    // SAFETY: loom's threads are all the same real one.
    unsafe impl<T> Send for OnOneThread<T> {}
    let body = OnOneThread(body);
    let thread = loom::thread::Builder::new().stack_size(1 << 17).spawn(move || OnOneThread({ body }.0()));
    move || thread.unwrap().join().unwrap().0
}

/// Runs `test` once for each way in which its [`race`] can go.
pub(crate) fn explore(test: impl Fn() + Send + Sync + 'static) {
    let (mut builder, test) = (loom::model::Builder::new(), Arc::new(test));
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 20_000;
    builder.check(move || {
        let test = test.clone();
        PHASE.set(Phase::Preparing(BTreeMap::new()));
        spawn(move || test())();
        PHASE.set(Phase::Outside);
    });
}

/// Runs `here` on the calling thread, against `there` on another.
pub(crate) fn race<R: 'static>(here: impl FnOnce(), there: impl FnOnce() -> R + 'static) -> R {
    let Phase::Preparing(values) = PHASE.replace(Phase::Outside) else { panic!("a test has one race") };
    let mut words = StandIns::new(|| Word::new(0));
    words.by_address.extend(values.into_iter().map(|(address, value)| (address, Rc::new(Word::new(value)))));
    let (places, cores) = (StandIns::new(|| UnsafeCell::new(())), Rc::new([0, 0].map(Word::new)));
    PHASE.set(Phase::Racing { words, places, cores });
    let join = spawn(|| {
        CORE.with(|core| core.set(1));
        there()
    });
    here();
    let result = join();
    PHASE.set(Phase::Preparing(BTreeMap::new()));
    result
}

/// Tells loom that the first of these plain bytes is used, so that it reports a race for it.
pub(crate) fn touch(bytes: &[u8], writes: bool) {
    let place = PHASE.with_borrow_mut(|phase| match phase {
        Phase::Racing { places, .. } => Some(places.at(bytes.as_ptr().addr() / GRAIN)),
        _ => None,
    });
    match place {
        Some(place) if writes => place.with_mut(|_| ()),
        Some(place) => place.with(|_| ()),
        None => {}
    }
}

fn cores() -> Option<Rc<[Word; 2]>> {
    let cores = |phase: &RefCell<Phase>| {
        if let Phase::Racing { cores, .. } = &*phase.borrow() { Some(cores.clone()) } else { None }
    };
    PHASE.try_with(cores).ok().flatten()
}

/// Whether a test is being explored, in which no time passes.
pub(super) fn is_exploring() -> bool {
    PHASE.try_with(|phase| !matches!(*phase.borrow(), Phase::Outside)) == Ok(true)
}

pub(super) fn current_thread() -> Option<usize> {
    is_exploring().then(|| 0x1234_5000 * (1 + CORE.with(Cell::get)))
}

/// Stands for `membarrier`, which orders itself with every other thread's [`compiler_fence`]s.
pub(super) fn barrier() -> bool {
    cores().map(|cores| cores.iter().for_each(|core| _ = core.fetch_add(0, AcqRel))).is_some()
}

pub(crate) fn compiler_fence(order: Ordering) {
    cores().map_or_else(
        || atomic::compiler_fence(order),
        |cores| _ = cores[CORE.with(Cell::get)].fetch_add(0, AcqRel),
    );
}

pub(crate) fn fence(order: Ordering) {
    if cores().is_some() { loom::sync::atomic::fence(order) } else { atomic::fence(order) }
}

pub(crate) fn yield_now() {
    if cores().is_some() { loom::thread::yield_now() } else { std::thread::yield_now() }
}

fn stand_in(address: usize) -> Option<Rc<Word>> {
    let find = |phase: &RefCell<Phase>| {
        if let Phase::Racing { words, .. } = &mut *phase.borrow_mut() {
            Some(words.at(address))
        } else {
            None
        }
    };
    PHASE.try_with(find).ok().flatten()
}

fn note(address: usize, value: u64) {
    let _ = PHASE.try_with(|phase| {
        if let Phase::Preparing(values) = &mut *phase.borrow_mut() {
            values.insert(address, value);
        }
    });
}

/// Loom gives only fences the full strength of `SeqCst`.
fn after_write(order: Ordering) {
    if order == SeqCst {
        fence(SeqCst);
    }
}

macro_rules! modelled {
    ($name:ident, $value:ty, $from_word:expr) => {
        #[derive(Default)]
        #[repr(transparent)]
        pub(crate) struct $name(atomic::$name);

        #[allow(dead_code, reason = "no type's user needs every method")]
        impl $name {
            pub const fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            pub fn as_ptr(&self) -> *mut $value {
                self.0.as_ptr()
            }

            fn stand_in(&self) -> Option<Rc<Word>> {
                stand_in(self.as_ptr().addr())
            }

            fn noted<R>(&self, result: R) -> R {
                note(self.as_ptr().addr(), self.0.load(Relaxed) as u64);
                result
            }

            pub fn load(&self, order: Ordering) -> $value {
                self.stand_in()
                    .map_or_else(|| self.noted(self.0.load(order)), |word| $from_word(word.load(order)))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.stand_in().inspect(|word| word.store(value as u64, order));
                self.0.store(value, order);
                self.noted(after_write(order));
            }

            pub fn fetch_update(
                &self,
                order: Ordering,
                failure: Ordering,
                mut change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                let Some(word) = self.stand_in() else {
                    return self.noted(self.0.fetch_update(order, failure, change));
                };
                let changed = |word| {
                    change($from_word(word))
                        .inspect(|&after| self.0.store(after, Relaxed))
                        .map(|after| after as u64)
                };
                let before = word.fetch_update(order, failure, changed);
                after_write(order);
                before.map($from_word).map_err($from_word)
            }

            pub fn compare_exchange(
                &self,
                old: $value,
                new: $value,
                order: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                let Some(word) = self.stand_in() else {
                    return self.noted(self.0.compare_exchange(old, new, order, failure));
                };
                let before = word
                    .compare_exchange(old as u64, new as u64, order, failure)
                    .inspect(|_| self.0.store(new, Relaxed));
                after_write(order);
                before.map($from_word).map_err($from_word)
            }

            fn update(
                &self,
                order: Ordering,
                real: impl FnOnce(&atomic::$name) -> $value,
                modelled: impl FnOnce(&Word) -> u64,
            ) -> $value {
                let before = self.stand_in().map(|word| $from_word(modelled(&word)));
                let really_before = self.noted(real(&self.0));
                after_write(order);
                before.unwrap_or(really_before)
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                self.update(order, |real| real.swap(value, order), |word| word.swap(value as u64, order))
            }

            pub fn fetch_or(&self, value: $value, order: Ordering) -> $value {
                self.update(
                    order,
                    |real| real.fetch_or(value, order),
                    |word| word.fetch_or(value as u64, order),
                )
            }
        }
    };
}

modelled!(AtomicU64, u64, u64::from);
modelled!(AtomicUsize, usize, |word| word as usize);
modelled!(AtomicBool, bool, |word| word != 0);

impl AtomicU64 {
    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.update(order, |real| real.fetch_add(value, order), |word| word.fetch_add(value, order))
    }

    pub fn fetch_sub(&self, value: u64, order: Ordering) -> u64 {
        self.update(order, |real| real.fetch_sub(value, order), |word| word.fetch_sub(value, order))
    }
}

pub(crate) type Mutex<T> = lock_api::Mutex<Spin, T>;
pub(crate) type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Spin, T>;

pub(crate) struct Spin(AtomicBool);

// SAFETY: only the thread that finds the flag clear holds the lock, until it clears the flag.
unsafe impl lock_api::RawMutex for Spin {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = lock_api::GuardNoSend;

    fn lock(&self) {
        while !self.try_lock() {
            yield_now();
        }
    }

    fn try_lock(&self) -> bool {
        self.0.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    unsafe fn unlock(&self) {
        self.0.swap(false, Release);
    }
}
