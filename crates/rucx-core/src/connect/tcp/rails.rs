//! Further TCP links for the large messages of a connection, each between two interfaces of its own.

use std::time::Duration;

use super::{Route, Speed, plan};
use crate::connect::clock::sleep;
use crate::connect::dial::{ATTEMPT_TIMEOUT, Dial};
use crate::connect::race::{Failures, unreachable};
use crate::connect::remote::Candidates;
use crate::connect::{MAX_LANES, Path};

/// A network that is this many times slower than the best adds little, and is mostly meant for something else.
const TOO_SLOW: u64 = 8;
/// The pauses before the tries to make up for a lost rail.
const RETRY_SECONDS: [u64; 7] = [1, 2, 4, 8, 16, 32, 64];

impl Dial {
    /// Adds rails beside the paths that are `in_use`, from this dial's lane on.
    pub async fn add_tcp_rails(mut self, mut in_use: Vec<Path>, is_after_loss: bool) {
        if self.local.context.host() == self.address.identity().host {
            return;
        }
        let known = in_use.len();
        for &pause in if is_after_loss { &RETRY_SECONDS[..] } else { &[0] } {
            sleep(Duration::from_secs(pause)).await;
            let mut routes = plan(&self.local.context, &self.address).0;
            routes.retain(|route| route.speed != Speed::LAST_RESORT);
            while in_use.len() < self.local.context.config.max_rails
                && self.id.lane < MAX_LANES
                && let Some(path) = self.add_tcp_rail(&mut routes, &in_use).await
            {
                in_use.push(path);
                self.id.lane += 1;
            }
            if in_use.len() > known {
                return;
            }
        }
    }

    async fn add_tcp_rail(&self, routes: &mut Vec<Route>, in_use: &[Path]) -> Option<Path> {
        let best = in_use.iter().map(|path| path.speed).max_by_key(|speed| speed.megabits())?;
        // A rail gains nothing from an interface that another lane uses, on either side.
        routes.retain(|route| {
            in_use.iter().all(|used| route.device != used.device && !route.path().is_like(used))
        });
        let mut failures = Failures::default();
        let is_too_slow = |route: &mut Route| {
            route.speed != Speed::UNKNOWN && route.speed.megabits() <= best.megabits() / TOO_SLOW
        };
        for route in routes.extract_if(.., is_too_slow) {
            failures.push(
                route.path(),
                unreachable(format_args!("at {}, it is too slow beside {best}", route.speed)),
            );
        }
        let candidates = Candidates { routes: routes.clone(), pairs: Vec::new(), allows_tcp: true };
        let path = self.add_rail(&candidates, ATTEMPT_TIMEOUT, &mut failures).await;
        routes.retain(|route| !failures.all.iter().any(|(failed, _)| *failed == route.path()));
        path
    }
}
