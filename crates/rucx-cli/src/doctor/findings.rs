//! What the doctor finds, printed as it is found.

use std::fmt::Display;

use anyhow::{Result, ensure};

use crate::peer::printable;
use crate::print_line;

/// What a fault costs, and how to mend it.
pub type Advice<'a> = (&'a str, &'a str);

#[derive(Default)]
pub struct Findings {
    broken: usize,
}

impl Findings {
    pub fn ok(&mut self, subject: impl Display, text: impl Display) -> Result<()> {
        self.print("ok", subject, text)
    }

    /// Something that is absent or turned off, which is no fault.
    pub fn note(&mut self, subject: impl Display, text: impl Display) -> Result<()> {
        self.print("-", subject, text)
    }

    /// Jobs will run, but slower or smaller than they could.
    pub fn warn(&mut self, subject: impl Display, text: impl Display, advice: Advice<'_>) -> Result<()> {
        self.print("warning", subject, text).and_then(|()| advise(advice))
    }

    pub fn broken(&mut self, subject: impl Display, text: impl Display, advice: Advice<'_>) -> Result<()> {
        self.broken += 1;
        self.print("BROKEN", subject, text).and_then(|()| advise(advice))
    }

    /// Reports what an attempt found, or its error as broken. Returns whether it worked.
    pub fn check(
        &mut self,
        subject: impl Display,
        found: Result<String>,
        advice: Advice<'_>,
    ) -> Result<bool> {
        match found {
            Ok(text) => self.ok(subject, text).map(|()| true),
            Err(error) => self.broken(subject, error, advice).map(|()| false),
        }
    }

    fn print(&self, verdict: &str, subject: impl Display, text: impl Display) -> Result<()> {
        print_line(printable(&format!("{verdict:<8} {subject}: {text:#}")))
    }

    pub fn verdict(&self) -> Result<()> {
        ensure!(self.broken != 1, "1 thing is broken");
        ensure!(self.broken == 0, "{} things are broken", self.broken);
        Ok(())
    }
}

fn advise((cost, remedy): Advice<'_>) -> Result<()> {
    print_line(format!("{:8} cost: {cost}\n{0:8} mend: {remedy}", ""))
}
