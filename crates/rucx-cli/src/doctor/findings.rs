//! What the doctor finds, printed as it is found.

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde_json::json;

use super::Speed;
use crate::peer::printable;
use crate::print_line;

/// What a fault costs, and how to mend it.
pub type Advice<'a> = (&'a str, &'a str);

pub struct Findings {
    broken: usize,
    /// With `--json`, they are kept until the end.
    kept: Option<Vec<serde_json::Value>>,
}

impl Findings {
    pub fn new(json: bool) -> Self {
        Self { broken: 0, kept: json.then(Vec::new) }
    }

    pub fn ok(&mut self, subject: impl Display, text: impl Display) -> Result<()> {
        self.print("ok", subject, text, None)
    }

    /// Something that is absent or turned off, which is no fault.
    pub fn note(&mut self, subject: impl Display, text: impl Display) -> Result<()> {
        self.print("-", subject, text, None)
    }

    /// Jobs will run, but slower or smaller than they could.
    pub fn warn(&mut self, subject: impl Display, text: impl Display, advice: Advice<'_>) -> Result<()> {
        self.print("warning", subject, text, Some(advice))
    }

    pub fn broken(&mut self, subject: impl Display, text: impl Display, advice: Advice<'_>) -> Result<()> {
        self.broken += 1;
        self.print("BROKEN", subject, text, Some(advice))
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

    /// Likewise for a path, which is worth a warning if it is far slower than its kind should be.
    pub fn check_speed(
        &mut self,
        subject: impl Display,
        found: Result<Speed>,
        advice: Advice<'_>,
    ) -> Result<bool> {
        match found {
            Ok(speed) if speed.is_far_too_slow() => {
                let remedy = "give each polling process a core of its own, and look for other load on the host or the network";
                let text = format!("{speed}, which is far slower than such a path should be");
                self.warn(subject, text, ("every message waits that much longer", remedy)).map(|()| true)
            }
            found => self.check(subject, found.map(|speed| speed.to_string()), advice),
        }
    }

    fn print(
        &mut self,
        verdict: &str,
        subject: impl Display,
        text: impl Display,
        advice: Option<Advice<'_>>,
    ) -> Result<()> {
        if let Some(kept) = &mut self.kept {
            let (verdict, (cost, mend)) =
                (if verdict == "-" { "note".to_owned() } else { verdict.to_lowercase() }, advice.unzip());
            kept.push(json!({ "verdict": verdict, "subject": subject.to_string(), "text": format!("{text:#}"), "cost": cost, "mend": mend }));
            return Ok(());
        }
        print_line(printable(&format!("{verdict:<8} {subject}: {text:#}")))?;
        advice.map_or(Ok(()), |(cost, remedy)| {
            print_line(format!("{:8} cost: {cost}\n{0:8} mend: {remedy}", ""))
        })
    }

    pub fn verdict(&self) -> Result<()> {
        if let Some(findings) = &self.kept {
            print_line(json!({ "ok": self.broken == 0, "findings": findings }))?;
        }
        ensure!(self.broken != 1, "1 thing is broken");
        ensure!(self.broken == 0, "{} things are broken", self.broken);
        Ok(())
    }
}
