//! The `rucx` program, run as its users run it. All traffic stays on loopback.

mod doctor;
mod info;
mod perftest;
mod rig;
mod run;
