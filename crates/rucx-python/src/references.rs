//! Tells buffers of plain data from those whose items hold references: objects, pointers, or NumPy's strings of
//! variable width. To send those would give addresses away, and to receive into them would corrupt the process.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// Fails if the items of `exporter` hold references. `format` is what it gave for them, if it has one.
pub fn refuse(exporter: &Bound<'_, PyAny>, format: Option<&[u8]>) -> PyResult<()> {
    static HIDDEN_IN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = exporter.py();
    // A structure's format may leave fields out, and that of ctypes, whose classes have metaclasses, may be
    // anything. Python is asked only about those, since that takes as long as a short send.
    let may_hide = format.is_none_or(|format| format.contains(&b'{') || format.contains(&b'x'))
        || !exporter.get_type().is_exact_instance_of::<PyType>();
    let is_hidden = || HIDDEN_IN.import(py, "rucx._references", "hidden_in")?.call1((exporter,))?.is_truthy();
    if format.is_some_and(names_one) || (may_hide && is_hidden()?) {
        return Err(PyTypeError::new_err(
            "the buffer holds Python objects or pointers, not plain data; serialize them first",
        ));
    }
    Ok(())
}

/// Whether a format of PEP 3118 has an object (`O`), a pointer (`P`, `&`), a function (`X`) or a C string (`z`, `Z`).
fn names_one(format: &[u8]) -> bool {
    // The names of a structure's fields stand between colons.
    format.split(|&byte| byte == b':').step_by(2).any(|codes| {
        codes.iter().enumerate().any(|(at, code)| match code {
            // Before a floating-point code it makes a complex number.
            b'Z' => !codes.get(at + 1).is_some_and(|next| b"efdg".contains(next)),
            code => b"OP&Xz".contains(code),
        })
    })
}
