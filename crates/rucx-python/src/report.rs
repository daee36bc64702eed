//! Counters and paths as plain dictionaries.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rucx_core::{Counters, Path, PathState, Traffic};

fn traffic<'py>(py: Python<'py>, traffic: &Traffic) -> PyResult<Bound<'py, PyDict>> {
    [
        ("messages_sent", traffic.messages_sent),
        ("bytes_sent", traffic.bytes_sent),
        ("messages_received", traffic.messages_received),
        ("bytes_received", traffic.bytes_received),
    ]
    .into_py_dict(py)
}

/// `unread` is the number of messages in inboxes, where the engine cannot count them.
pub fn counters<'py>(py: Python<'py>, counters: &Counters, unread: usize) -> PyResult<Bound<'py, PyDict>> {
    let report = traffic(py, &counters.total())?;
    report.set_item("inline", traffic(py, &counters.inline)?)?;
    report.set_item("fragmented", traffic(py, &counters.fragmented)?)?;
    report.set_item("rendezvous", traffic(py, &counters.rendezvous)?)?;
    report.set_item("direct", traffic(py, &counters.direct)?)?;
    report.set_item("credit_stalls", counters.credit_stalls)?;
    report.set_item("fallbacks", counters.fallbacks)?;
    report.set_item("background_bytes", counters.background_bytes)?;
    report.set_item("background_events", counters.background_events)?;
    report.set_item("pending_sends", counters.pending_sends)?;
    report.set_item("unread_messages", unread)?;
    Ok(report)
}

pub fn path<'py>(py: Python<'py>, path: &Path) -> PyResult<Bound<'py, PyDict>> {
    let report = PyDict::new(py);
    report.set_item("transport", path.transport)?;
    report.set_item("device", &path.device)?;
    report.set_item("bytes_sent", path.bytes_sent)?;
    report.set_item("bytes_received", path.bytes_received)?;
    let passed_over = match &path.state {
        PathState::PassedOver(reason) => Some(reason.to_string()),
        _ => None,
    };
    report.set_item("passed_over", passed_over)?;
    report.set_item("encrypted", path.is_encrypted)?;
    report.set_item("reason", path.reason())?;
    Ok(report)
}
