//! Results as a table, CSV or JSON, and the line that shows progress meanwhile.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::Args;
use rucx::PathState;
use serde::Serialize;

use super::flags::Job;
use crate::measure::{Kind, Measurement};
use crate::peer::Route;
use crate::{print_line, units};

/// One result. The fields' names are those of the JSON and the CSV.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    #[serde(serialize_with = "as_text")]
    pub test: Kind,
    #[serde(serialize_with = "as_text")]
    pub path: Route,
    pub size: usize,
    pub operations: u64,
    pub seconds: f64,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub operations_per_second: f64,
    pub bytes_per_second: f64,
}

const CSV_HEADER: &str =
    "name,test,path,size,operations,seconds,median_us,p99_us,operations_per_second,bytes_per_second";

fn as_text<S: serde::Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

impl Row {
    pub fn new(job: &Job, found: &Measurement) -> Self {
        let microseconds = |seconds: f64| (seconds * 1e9).round() / 1e3;
        let main = found.paths.iter().find(|path| path.state == PathState::Main);
        Self {
            name: job.name.clone(),
            test: job.test.kind,
            path: main.map_or_else(Route::default, Route::from),
            size: job.test.size(),
            operations: found.operations,
            seconds: found.seconds(),
            median_us: found.latency(50.0).map(microseconds),
            p99_us: found.latency(99.0).map(microseconds),
            operations_per_second: (found.rate() * 1e3).round() / 1e3,
            bytes_per_second: (found.rate() * job.test.size() as f64).round(),
        }
    }

    fn csv(&self) -> String {
        let Self { test, size, operations, seconds, operations_per_second, bytes_per_second, .. } = self;
        let [name, path] =
            [self.name.clone(), self.path.to_string()].map(|text| match text.contains([',', '"']) {
                true => format!("\"{}\"", text.replace('"', "\"\"")),
                false => text,
            });
        let [median, p99] =
            [self.median_us, self.p99_us].map(|time| time.map_or(String::new(), |us| us.to_string()));
        format!(
            "{name},{test},{path},{size},{operations},{seconds},{median},{p99},{operations_per_second},{bytes_per_second}"
        )
    }

    fn cells(&self) -> [String; 7] {
        let time = |us: Option<f64>| us.map_or("-".to_owned(), |us| units::time(us / 1e6));
        [
            self.name.clone(),
            self.path.to_string(),
            units::size(self.size),
            time(self.median_us),
            time(self.p99_us),
            units::rate(self.operations_per_second),
            units::bandwidth(self.bytes_per_second),
        ]
    }
}

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// Print JSON
    #[arg(long, help_heading = "Output")]
    json: bool,

    /// Print CSV
    #[arg(short = 'v', long, conflicts_with = "json", help_heading = "Output")]
    csv: bool,

    /// Show no progress
    #[arg(short = 'f', long = "final", help_heading = "Output")]
    only_final: bool,
}

pub struct Report {
    output: Output,
    shows_progress: bool,
    name_width: usize,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn new(output: Output, jobs: &[Job]) -> Self {
        let name_width = jobs.iter().map(|job| job.name.chars().count()).fold("test".len(), usize::max);
        let shows_progress = !output.only_final && io::stderr().is_terminal();
        Self { output, shows_progress, name_width, rows: Vec::new() }
    }

    /// Shows that `share` of the whole run is done, and what is running now.
    pub fn show_progress(&self, job: &Job, share: f64) {
        if self.shows_progress {
            let bar = "#".repeat((share * 20.0) as usize);
            let (percent, size) = ((share * 100.0) as u32, units::size(job.test.size()));
            let _ = write!(io::stderr(), "\r[{bar:<20}] {percent:>3}%  {} {size}\x1b[K", job.test.kind);
        }
    }

    pub fn clear_progress(&self) {
        if self.shows_progress {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }

    /// Prints the row now, unless the format has to wait for them all.
    pub fn add(&mut self, row: Row) -> Result<()> {
        let headings = ["test", "path", "size", "median", "99%", "rate", "bandwidth"].map(str::to_owned);
        let (header, line) = if self.output.csv {
            (CSV_HEADER.to_owned(), row.csv())
        } else {
            (self.aligned(headings), self.aligned(row.cells()))
        };
        if !self.output.json {
            print_line(if self.rows.is_empty() { format!("{header}\n{line}") } else { line })?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        if self.output.json { print_line(serde_json::to_string_pretty(&self.rows)?) } else { Ok(()) }
    }

    fn aligned(&self, [name, path, size, median, p99, rate, bandwidth]: [String; 7]) -> String {
        format!(
            "{name:<0$}  {path:<12} {size:>9} {median:>9} {p99:>9} {rate:>10} {bandwidth:>11}",
            self.name_width
        )
    }
}
