//! The core's Fisher and optimizer on PyTorch tensors. Each tensor operation is a call into Python.

mod backend;
mod config;
mod fisher;
mod optimizer;
mod probe;
mod scalar;
mod whitening;

use natgrad::linalg::Block;
use pyo3::prelude::*;

pub use fisher::TensorFisher;
pub use optimizer::TensorOptimizer;
pub use whitening::{WhiteningController, WhiteningPlanner};

/// Runs `operation` attached to the interpreter. The core propagates a Python exception unchanged.
fn call_python<T>(operation: impl FnOnce(Python<'_>) -> PyResult<T>) -> natgrad::Result<T> {
    Python::attach(operation).map_err(|error| natgrad::Error::Backend(Box::new(error)))
}

fn create_blocks(shapes: &[(usize, usize)]) -> Vec<Block> {
    shapes.iter().map(|&(rows, columns)| Block { rows, columns, bias: false }).collect()
}
