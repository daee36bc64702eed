//! Three real engines on simulated links, used at random and checked against what a caller may expect.
//!
//! One worker is connected to each of the others. A run makes calls, lets links move and break, then has
//! everything received and closes down. Each operation must end exactly once and with a result that can be
//! explained, its buffer must be left alone from then on, and nothing may be left in any engine.

mod accesses;
mod dice;
mod forgery;
mod messages;
mod network;
mod operations;
mod streams;
#[cfg(test)]
mod tests;

pub(crate) use self::dice::Dice;
use self::messages::Held;
use self::network::{Connection, End};
use self::operations::{Operation, What};
use crate::buffer::Pool;
use crate::{ActiveMessage, Config, Context, Engine, Event, INLINE_LIMIT, Place, WorkerOptions};

/// The most calls in a run.
const STEPS: usize = 400;

/// What may happen in a run, beyond ordinary traffic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hazards {
    /// Operations are cancelled.
    cancels: bool,
    /// Little memory is allowed for unmatched messages.
    cramped: bool,
    /// Endpoints are closed and regions unmapped in the middle of traffic.
    closes: bool,
    /// Links are cut and endpoints aborted.
    deaths: bool,
    /// Links are cut, and replaced.
    failover: bool,
    /// Frames are damaged on the first connection.
    forgery: bool,
}

struct World {
    // Engines go first, since they use the memory of operations and regions.
    workers: [Engine; 3],
    /// The peer of end `n` is `n ^ 1`, and its connection is `n / 2`.
    ends: Vec<End>,
    connections: Vec<Connection>,
    /// An operation's index is its token, and gives the order of the calls.
    operations: Vec<Operation>,
    held: Vec<Held>,
    hazards: Hazards,
    /// The longest message.
    largest: usize,
    now: u64,
    dice: Dice,
}

/// Runs the simulation that a fuzzer's bytes describe.
pub(crate) fn run_script(script: &[u8]) {
    let mut dice = Dice::scripted(script);
    let [cancels, cramped, closes, deaths, failover, honest] =
        [2, 2, 2, 4, 4, 4].map(|odds| dice.one_in(odds));
    let mut world =
        World::new(Hazards { cancels, cramped, closes, deaths, failover, forgery: !honest }, dice);
    for _ in 0..STEPS {
        if world.dice.has_script() {
            world.step();
        }
    }
    world.conclude();
}

impl World {
    fn new(hazards: Hazards, mut dice: Dice) -> Self {
        let budget = if hazards.cramped { dice.pick(&["1", "20K", "600K"]) } else { "inf" };
        let config =
            Config::default().with("TLS", "self").and_then(|config| config.with("MAX_UNEXPECTED", budget));
        let context = Context::with_config(config.unwrap()).unwrap();
        let mut world = Self {
            workers: [(); 3].map(|()| Engine::new(&context, WorkerOptions::default()).unwrap()),
            ends: Vec::new(),
            connections: Vec::new(),
            operations: Vec::new(),
            held: Vec::new(),
            hazards,
            largest: dice.pick(&[200, 200, 20_000, 20_000, 20_000, 100_000, 300_000, operations::LARGEST]),
            now: 0,
            dice,
        };
        world.connect([0, 1]);
        world.connect([0, 2]);
        world
    }

    fn step(&mut self) {
        let end = self.dice.pick(&[0, 1, 1, 2, 3]);
        let (worker, open) = (self.ends[end].worker, !self.ends[end].closed);
        let Hazards { cancels, closes, deaths, failover, forgery, .. } = self.hazards;
        match self.dice.below(64) {
            0..10 if open => self.send_tag(end),
            10..13 if open => self.send_active(end),
            13..16 if open => self.write(end),
            16..19 if open => self.read(end),
            19..24 if open => self.access(end),
            24 if open => self.flush(end),
            25..32 => self.receive(end),
            32..34 => self.claim(end),
            34..37 => self.use_held(),
            37..40 if cancels => self.cancel_any(),
            40 if closes && open && self.dice.one_in(4) => self.close(end),
            41 if closes && self.dice.one_in(4) => self.unmap(end),
            42 if deaths && open && self.dice.one_in(8) => self.abort(end),
            43 if failover || (deaths && self.dice.one_in(4)) => self.cut(end / 2),
            43 => self.cut_rail(end / 2),
            44 => self.add_rail(end / 2),
            45..48 => _ = self.tend_links(end),
            48 if forgery => self.forge(),
            49 => self.now += self.dice.up_to(1500) as u64,
            _ => _ = self.turn(worker),
        }
        self.take_events();
    }

    fn turn(&mut self, worker: usize) -> bool {
        let moved = self.dice.one_in(2) && self.fast_turn(worker);
        self.workers[worker].simulate_turn(self.now) | self.take_events() | moved
    }

    /// Does what the C library's progress call does before it falls back on the general path.
    fn fast_turn(&mut self, worker: usize) -> bool {
        let (mut completed, most) = (Vec::new(), self.dice.pick(&[0, 1, usize::MAX, usize::MAX]));
        let (moved, _) = self.workers[worker].progress_fast(|token, outcome| {
            let is_taken = completed.len() < most;
            completed.extend(is_taken.then_some((token, outcome)));
            is_taken
        });
        let (mut room, mut position, mut messages) =
            (vec![0; self.dice.pick(&[20, INLINE_LIMIT])], 0, Vec::new());
        let engine = &mut self.workers[worker];
        while let Some((id, copied)) = engine
            .take_short_am(&mut room, Some)
            .or_else(|| engine.try_take_active_inline(&mut position, &mut room, Some))
        {
            let (data, header) = room[..copied.length + copied.header_length].split_at(copied.length);
            let mut block = Pool::default().take_aligned(data.len(), 8, header).unwrap();
            block.copy_from_slice(data);
            messages.push(ActiveMessage { id, reply: copied.reply, block, remote: None });
        }
        engine.simulate_return();
        let moved = moved || !messages.is_empty();
        completed.into_iter().for_each(|(token, outcome)| self.finish(token.0 as usize, Ok(outcome)));
        messages.into_iter().for_each(|message| self.handle_active(worker, message));
        moved
    }

    fn take_events(&mut self) -> bool {
        let mut any = false;
        for worker in 0..self.workers.len() {
            while let Some(event) = self.workers[worker].next_event() {
                any = true;
                match event {
                    Event::Done(token, result) => self.finish(token.0 as usize, result),
                    Event::Active(message) => self.handle_active(worker, message),
                    Event::Failed(id, error) => self.handle_failure(worker, id, &error),
                    Event::Readable(id) => self.handle_readable(worker, id),
                    _ => {}
                }
            }
        }
        any
    }

    /// Lets the links move until nothing more can happen without a call.
    fn run_until_quiet(&mut self) {
        let mut waits = 0;
        for _ in 0..1_000_000 {
            let moved = (0..self.ends.len()).fold(false, |moved, end| self.tend_links(end) | moved);
            if (0..self.workers.len()).fold(moved, |moved, worker| self.turn(worker) | moved) {
                continue;
            }
            if waits == 20
                || !self
                    .workers
                    .iter()
                    .any(|worker| worker.protocol().awaits_tick() || worker.protocol().needs_polling())
            {
                return;
            }
            (self.now, waits) = (self.now + 1000, waits + 1);
        }
        panic!("the traffic never stops");
    }

    fn conclude(mut self) {
        self.run_until_quiet();
        self.check_readers_were_told();
        for end in 0..if self.hazards.forgery { 2 } else { 0 } {
            self.abort(end);
            self.workers[self.ends[end].worker]
                .simulate_failure(self.ends[end].id, &crate::transport::peer_lost());
        }
        while {
            self.run_until_quiet();
            self.drain_messages() | self.drain_streams()
        } {}
        self.check_messages();
        self.check_streams();
        for index in 0..self.operations.len() {
            let operation = &self.operations[index];
            if operation.is_pending() {
                let may_wait = matches!(operation.what, What::Receive(_) | What::Read(_) | What::Close);
                assert!(may_wait, "{operation:?} never ends");
                assert!(
                    operation.place.is_none() || self.cancel(index),
                    "operation {index} cannot be cancelled"
                );
            }
        }
        for end in 0..self.ends.len() {
            if !self.ends[end].closed {
                self.close(end);
            }
            if self.dice.one_in(2) {
                self.run_until_quiet();
            }
        }
        self.run_until_quiet();
        self.check_accesses();
        self.operations.iter().for_each(Operation::check_over);
        for worker in &self.workers {
            worker.protocol().assert_empty();
            assert!(!worker.has_simulated_links(), "a link was left open");
        }
    }

    fn cancel_any(&mut self) {
        let can_try = |operation: &Operation| operation.is_pending() && operation.place.is_some();
        let pending: Vec<_> =
            (0..self.operations.len()).rev().filter(|&index| can_try(&self.operations[index])).collect();
        if !pending.is_empty() {
            let index = pending[self.dice.up_to(pending.len()) - 1];
            self.cancel(index);
        }
    }

    fn engine(&mut self, end: usize) -> &mut Engine {
        &mut self.workers[self.ends[end].worker]
    }

    fn place(&self, end: usize) -> Option<Place> {
        Some(Place::Endpoint(self.ends[end].id))
    }
}
