//! The simulation under each hazard. `RUCX_TEST_SEEDS=1000` runs more seeds, and `RUCX_TEST_SEEDS=17..18`
//! with `RUCX_LOG_LEVEL=trace` tells the story of one.

use std::panic::catch_unwind;

use super::{Dice, Hazards, STEPS, World, run_script};

fn each_seed(run: impl Fn(Dice) + std::panic::RefUnwindSafe) {
    if std::env::var_os("RUCX_LOG_LEVEL").is_some() {
        crate::Config::from_env().unwrap().init_logging().unwrap();
    }
    let seeds = std::env::var("RUCX_TEST_SEEDS").unwrap_or_else(|_| "40".to_owned());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let failed: Vec<u64> = seeds
        .filter(|&seed| {
            catch_unwind(|| run(Dice::seeded(seed))).inspect_err(|_| println!("with seed {seed}")).is_err()
        })
        .take(3)
        .collect();
    assert!(failed.is_empty(), "seeds {failed:?} fail");
}

fn simulate(hazards: Hazards) {
    each_seed(|mut dice| {
        let steps = STEPS / dice.pick(&[1, 1, 3, 10]);
        let mut world = World::new(hazards, dice);
        (0..steps).for_each(|_| world.step());
        world.conclude();
    });
}

#[test]
fn everything_arrives_in_order_however_links_cut_block_and_delay() {
    simulate(Hazards::default());
}

#[test]
fn a_tiny_budget_stalls_nothing_that_is_asked_for() {
    simulate(Hazards { cramped: true, ..Hazards::default() });
}

#[test]
fn what_is_cancelled_never_happens_and_the_rest_does() {
    simulate(Hazards { cancels: true, cramped: true, ..Hazards::default() });
}

#[test]
fn a_close_delivers_what_was_sent_before_it() {
    simulate(Hazards { closes: true, cramped: true, ..Hazards::default() });
}

#[test]
fn a_death_ends_the_operations_of_its_connection_and_no_others() {
    simulate(Hazards { deaths: true, closes: true, cancels: true, ..Hazards::default() });
}

#[test]
fn failover_loses_repeats_and_reorders_nothing() {
    simulate(Hazards { failover: true, cancels: true, ..Hazards::default() });
}

#[test]
fn failover_carries_a_close_to_its_end() {
    simulate(Hazards { failover: true, closes: true, cramped: true, ..Hazards::default() });
}

#[test]
fn damaged_frames_harm_only_their_own_connection() {
    simulate(Hazards { forgery: true, cancels: true, closes: true, ..Hazards::default() });
}

#[test]
fn hazards_can_come_together() {
    each_seed(|mut dice| run_script(&(0..1500).map(|_| dice.word() as u8).collect::<Vec<_>>()));
}
