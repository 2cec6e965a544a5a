//! `Fisher` on tensors. A vector is a list with a matrix for each block.

use std::sync::{Mutex, PoisonError};

use natgrad::{Fisher, Random};
use pyo3::prelude::*;
use rand::SeedableRng;

use super::backend::{Tensor, TorchBackend};
use super::config::parse_fisher_config;
use super::create_blocks;
use super::probe::PythonBatches;
use crate::config::Config;
use crate::error::Result;

#[pyclass(module = "natgrad._native")]
pub struct TensorFisher {
    backend: TorchBackend,
    /// The mutex only makes the type `Sync`. PyO3's borrow check guards each `&mut self`.
    fisher: Mutex<Fisher<'static, TorchBackend>>,
}

impl TensorFisher {
    fn get_fisher(&mut self) -> &mut Fisher<'static, TorchBackend> {
        self.fisher.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn to_python_list<'py>(&self, py: Python<'py>, blocks: &[Tensor]) -> Result<Bound<'py, PyAny>> {
        Ok(self.backend.to_arguments(blocks).into_pyobject(py)?)
    }
}

#[pymethods]
impl TensorFisher {
    #[new]
    fn new(
        kernels: Bound<'_, PyAny>,
        shapes: Vec<(usize, usize)>,
        config: Config<'_>,
        batches: Py<PyAny>,
    ) -> Result<Self> {
        let (backend, blocks) = (TorchBackend::new(kernels)?, create_blocks(&shapes));
        let mut fisher = Fisher::new(backend.clone(), &blocks, parse_fisher_config(&config)?)?;
        fisher.accumulate(PythonBatches { backend: backend.clone(), blocks, batches })?;
        Ok(Self { backend, fisher: Mutex::new(fisher) })
    }

    /// Raises `ValueError` if a field of `config` has an invalid name or type.
    #[staticmethod]
    fn check_config(config: Config<'_>) -> PyResult<()> {
        parse_fisher_config(&config).map(drop)
    }

    fn rows(&mut self) -> usize {
        self.get_fisher().rows()
    }

    fn multiply<'py>(&mut self, v: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let product = self.get_fisher().multiply(&Tensor::from_iterable(v)?)?;
        self.to_python_list(v.py(), &product)
    }

    fn solve<'py>(&mut self, v: &Bound<'py, PyAny>, damping: f64) -> Result<Bound<'py, PyAny>> {
        let solution = self.get_fisher().solve(&Tensor::from_iterable(v)?, damping)?;
        self.to_python_list(v.py(), &solution)
    }

    fn diagonal<'py>(&mut self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let diagonal = self.get_fisher().diagonal()?;
        self.to_python_list(py, &diagonal)
    }

    fn log_determinant(&mut self, damping: f64) -> Result<f64> {
        Ok(self.get_fisher().log_determinant(damping)?)
    }

    fn draw<'py>(&mut self, py: Python<'py>, damping: f64, seed: u64) -> Result<Bound<'py, PyAny>> {
        let draw = self.get_fisher().draw(damping, &mut Random::seed_from_u64(seed))?;
        self.to_python_list(py, &draw)
    }

    fn dense<'py>(&mut self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let dense = self.get_fisher().to_dense()?;
        Ok(self.backend.to_argument(&dense).into_pyobject(py)?)
    }
}
