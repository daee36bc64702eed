//! The blocks of `get_many` and `put_many`, from Python's arrays and sequences. An array's numbers never become objects.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rucx_core::BlockRange;

use crate::errors::Result;
use crate::memory::IntegerArray;

pub fn parse(
    remote: &Bound<'_, PyAny>,
    local: &Bound<'_, PyAny>,
    length: &Bound<'_, PyAny>,
) -> Result<Vec<BlockRange>> {
    let (remote, local) = (numbers(remote, "remote offset")?, numbers(local, "local offset")?);
    // An array of one element may pass for a number too.
    let is_list = length.len().is_ok() || !length.hasattr("__index__")? && length.hasattr("__dlpack__")?;
    let (common, lengths) = match is_list {
        true => (0, Some(numbers(length, "length")?)),
        false => (number(length, || "the length".into())?, None),
    };
    for (what, count) in
        [("local offsets", local.len()), ("lengths", lengths.as_ref().map_or(remote.len(), Vec::len))]
    {
        if count != remote.len() {
            return Err(PyValueError::new_err(format!(
                "there are {} remote offsets and {count} {what}",
                remote.len()
            ))
            .into());
        }
    }
    let mut blocks = Vec::new();
    blocks.try_reserve_exact(remote.len())?;
    blocks.extend(remote.into_iter().zip(local).enumerate().map(|(index, (remote, local))| BlockRange {
        remote,
        local,
        length: lengths.as_ref().map_or(common, |lengths| lengths[index]),
    }));
    Ok(blocks)
}

fn numbers(list: &Bound<'_, PyAny>, what: &str) -> Result<Vec<usize>> {
    let (name, mut numbers) = (|index| format!("block {index}: the {what}"), Vec::new());
    if let Some(array) = IntegerArray::of(list) {
        numbers.try_reserve_exact(array.iter().len())?;
        for (index, value) in array.iter().enumerate() {
            numbers.push(value.try_into().map_err(|_| out_of_range(name(index), value))?);
        }
        return Ok(numbers);
    }
    let not_a_list =
        |_| PyTypeError::new_err(format!("each {what} must be in an array or a sequence of integers"));
    for (index, item) in list.try_iter().map_err(not_a_list)?.enumerate() {
        numbers.try_reserve(1)?;
        numbers.push(number(&item?, || name(index))?);
    }
    Ok(numbers)
}

fn number(item: &Bound<'_, PyAny>, name: impl FnOnce() -> String) -> PyResult<usize> {
    item.extract().map_err(|error: PyErr| match error.is_instance_of::<PyTypeError>(item.py()) {
        true => PyTypeError::new_err(format!("{} is {item:?}, and must be an integer", name())),
        false => out_of_range(name(), item),
    })
}

fn out_of_range(name: String, value: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{name} is {value}, which is negative or too large"))
}
