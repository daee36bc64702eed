//! The flags that describe a test, on the command line or in a batch file, and the tests that they make.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Parser, ValueEnum, value_parser};

use crate::measure::{Amount, Kind, Layout, Memory, Test};
use crate::{units, usage};

const MAX_PIECES: usize = 4096;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Tests")]
pub struct TestFlags {
    /// The test to run [default: tag_lat and tag_bw]
    #[arg(short, long)]
    test: Option<Kind>,

    /// The size of a message, such as 8 or 64k; or of its pieces, as in 16,48,8k or 1024:16
    #[arg(short, long, value_parser = parse_pieces)]
    size: Option<std::vec::Vec<usize>>,

    /// How many iterations to time [default: about a second's worth]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..1 << 60))]
    iterations: Option<u64>,

    /// How many iterations to run before those
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u64).range(..1 << 60))]
    warm_up: Option<u64>,

    /// The most operations under way; 0 chooses by test and size
    #[arg(short = 'O', long, value_name = "COUNT")]
    outstanding: Option<usize>,

    /// How many threads each side runs the test on
    #[arg(short = 'T', long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// With multi the threads share one worker; otherwise each has its own
    #[arg(short = 'M', long, value_name = "MODE")]
    thread_mode: Option<ThreadMode>,

    /// How to wait [default: poll, unless both sides are here and there are more threads than processors]
    #[arg(short = 'E', long, value_name = "MODE")]
    wait: Option<Wait>,

    /// The layout of buffers, contig or iov: one for both sides, or the client's and the server's
    #[arg(short = 'D', long, value_parser = parse_pair::<Layout>)]
    layout: Option<[Layout; 2]>,

    /// The memory of buffers, host, cuda or cuda-managed: one for both sides, or the client's and the server's
    #[arg(short, long, value_parser = parse_pair::<Memory>)]
    memory: Option<[Memory; 2]>,

    /// Receive with a wildcard in the tag
    #[arg(short = 'C', long)]
    wildcard: bool,

    /// Probe for each message before receiving it
    #[arg(short = 'U', long)]
    unexpected: bool,

    /// Detect a peer's failure, which rucx always does
    #[arg(short = 'e')]
    error_handling: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ThreadMode {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Wait {
    Poll,
    Sleep,
}

/// A test, and the name of its row.
pub struct Job {
    pub name: String,
    pub test: Test,
}

/// A line of a batch file. Its name stands where a program's would.
#[derive(Parser)]
#[command(disable_help_flag = true)]
struct BatchLine {
    #[command(flatten)]
    flags: TestFlags,
}

impl TestFlags {
    /// The jobs for every combination of a line from each of the `batches`, and for each size of a `sweep`.
    pub fn jobs(&self, batches: &[impl AsRef<Path>], sweep: Option<&[usize]>) -> Result<Vec<Job>> {
        let mut named = vec![(Vec::new(), self.clone())];
        for batch in batches {
            let lines = read_batch(batch.as_ref())?;
            let combine = |(names, earlier): &(Vec<String>, Self)| -> Vec<_> {
                lines
                    .iter()
                    .map(|(name, line)| ([names, &[name.clone()][..]].concat(), line.or(earlier)))
                    .collect()
            };
            named = named.iter().flat_map(combine).collect();
        }
        let mut jobs = Vec::new();
        for (names, flags) in named {
            for test in flags.tests(sweep)? {
                let kind = (names.is_empty() || flags.test.is_none()).then(|| test.kind.to_string());
                jobs.push(Job { name: [&names, kind.as_slice()].concat().join("/"), test });
            }
        }
        Ok(jobs)
    }

    /// Makes sleeping the default where both sides' threads would have to share processors to poll.
    pub fn sleep_if_oversubscribed(&mut self) {
        if std::thread::available_parallelism().is_ok_and(|count| count.get() < 2 * self.threads()) {
            self.wait.get_or_insert(Wait::Sleep);
        }
    }

    pub fn threads(&self) -> usize {
        self.threads.unwrap_or(1).into()
    }

    fn tests(&self, sweep: Option<&[usize]>) -> Result<Vec<Test>> {
        ensure!(sweep.is_none() || self.size.is_none(), "a sweep chooses the sizes, so it takes no -s");
        let time = Duration::from_millis(if sweep.is_some() { 100 } else { 800 });
        let kinds = self.test.map_or(vec![Kind::TagLat, Kind::TagBw], |kind| vec![kind]);
        let sizes = |kind: Kind| match (sweep, &self.size) {
            (Some(sizes), _) => sizes.iter().map(|&size| vec![size]).collect(),
            (_, Some(pieces)) => vec![pieces.clone()],
            _ if self.test.is_none() && kind == Kind::TagBw => vec![vec![8], vec![1 << 20]],
            _ => vec![vec![8]],
        };
        let test = |kind, pieces| {
            let default = Test::new(kind, 0, time);
            Test {
                pieces,
                layouts: self.layout.unwrap_or(default.layouts),
                memories: self.memory.unwrap_or(default.memories),
                warm_up: self.warm_up.map_or(default.warm_up, Amount::Iterations),
                timed: self.iterations.map_or(default.timed, Amount::Iterations),
                window: self.outstanding.filter(|&count| count > 0),
                threads: self.threads.unwrap_or(1),
                shares_worker: self.thread_mode == Some(ThreadMode::Multi),
                sleeps: self.wait == Some(Wait::Sleep),
                wildcard: self.wildcard,
                unexpected: self.unexpected,
                ..default
            }
        };
        Ok(kinds
            .into_iter()
            .flat_map(|kind| sizes(kind).into_iter().map(move |pieces| test(kind, pieces)))
            .collect())
    }

    /// These flags, and the `earlier` ones where these are not given.
    fn or(&self, earlier: &Self) -> Self {
        Self {
            test: self.test.or(earlier.test),
            size: self.size.clone().or(earlier.size.clone()),
            iterations: self.iterations.or(earlier.iterations),
            warm_up: self.warm_up.or(earlier.warm_up),
            outstanding: self.outstanding.or(earlier.outstanding),
            threads: self.threads.or(earlier.threads),
            thread_mode: self.thread_mode.or(earlier.thread_mode),
            wait: self.wait.or(earlier.wait),
            layout: self.layout.or(earlier.layout),
            memory: self.memory.or(earlier.memory),
            wildcard: self.wildcard || earlier.wildcard,
            unexpected: self.unexpected || earlier.unexpected,
            error_handling: self.error_handling || earlier.error_handling,
        }
    }
}

fn read_batch(path: &Path) -> Result<Vec<(String, TestFlags)>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let Some(name) = words.first() else { continue };
        let place = format!("{}:{number}", path.display());
        ensure!(!name.starts_with('-'), "{place}: a line starts with a name, and then has the flags");
        let parsed = BatchLine::try_parse_from(&words);
        let parsed = parsed.map_err(|error| anyhow!("{place}: {}", usage::describe(&error, "perftest")))?;
        lines.push((name.to_string(), parsed.flags));
    }
    ensure!(!lines.is_empty(), "{} names no test", path.display());
    Ok(lines)
}

fn parse_pieces(text: &str) -> Result<Vec<usize>, String> {
    let mut pieces = Vec::new();
    for item in text.split(',') {
        let (size, count) = item.split_once(':').unwrap_or((item, "1"));
        let count = count.parse().ok().filter(|count| (1..=MAX_PIECES - pieces.len()).contains(count));
        let count = count.ok_or(format!("a message has from 1 to {MAX_PIECES} pieces"))?;
        pieces.extend(std::iter::repeat_n(units::parse_size(size)?, count));
    }
    Ok(pieces)
}

/// Reads `A` or `A,B`.
fn parse_pair<T: ValueEnum>(text: &str) -> Result<[T; 2], String> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    let parse = |name| {
        T::from_str(name, true).map_err(|_| {
            let names = T::value_variants()
                .iter()
                .filter_map(|value| Some(value.to_possible_value()?.get_name().into()));
            format!("{name:?} is not one of {}", names.collect::<Vec<String>>().join(", "))
        })
    };
    Ok([parse(first)?, parse(second)?])
}
