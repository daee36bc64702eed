//! The `rucx` program, run as its users run it. All traffic stays on loopback.

mod rig;
mod run;
