//! Creates the named tuples of `uctrs._records`.

use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::error::create_invalid_error;
use crate::peer::Peer;
use crate::shared::SharedWorker;

pub type Record<'py> = Bound<'py, PyAny>;

pub fn create_record<'py>(
    py: Python<'py>,
    class_name: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Record<'py>> {
    py.import("uctrs._records")?.getattr(class_name)?.call1(fields)
}

pub fn create_envelope<'py>(
    py: Python<'py>,
    shared: &Arc<SharedWorker>,
    envelope: uct::Envelope,
) -> PyResult<Record<'py>> {
    let record = create_record(
        py,
        "Envelope",
        (Peer::new(shared, envelope.peer), envelope.tag, envelope.len),
    )?;
    record.setattr("immediate", envelope.immediate).map(|()| record)
}

/// Creates a `Counters`. `None` stands for a peer that has been removed.
pub fn create_counters(py: Python<'_>, counters: Option<uct::Counters>) -> PyResult<Record<'_>> {
    let counters = counters.ok_or_else(|| create_invalid_error("the peer has been removed"))?;
    let fields = (
        counters.operations,
        counters.bytes,
        counters.messages_received,
        counters.bytes_received,
        counters.stalls,
        counters.errors,
        counters.emulated_bytes,
        counters.staged_bytes,
    );
    create_record(py, "Counters", fields)
}
