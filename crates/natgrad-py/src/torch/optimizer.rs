//! `Optimizer` on tensors.

use std::sync::{Mutex, PoisonError};

use natgrad::defaults::torch::{TorchOptions, TorchProblem, create_optimizer_config};
use natgrad::fisher::{FactorPartition, fit_tiles};
use natgrad::linalg::Block;
use natgrad::optimizer::Outcome;
use natgrad::{Optimizer, Rule};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::backend::{Tensor, TorchBackend};
use super::config::{create_defaults_dict, parse_optimizer_settings};
use super::create_blocks;
use super::probe::{PythonBatch, PythonProbe};
use crate::config::Config;
use crate::error::Result;

#[pyclass(module = "natgrad._native")]
pub struct TensorOptimizer {
    backend: TorchBackend,
    blocks: Vec<Block>,
    options: TorchOptions,
    /// The mutex only makes the type `Sync`. PyO3's borrow check guards each `&mut self`.
    optimizer: Mutex<Optimizer<TorchBackend>>,
}

/// In Python, a tile count of 0 denotes a diagonal factor.
fn parse_tilings(counts: &[[usize; 2]]) -> Vec<[FactorPartition; 2]> {
    let parse_tiling = |count| if count == 0 { FactorPartition::Diagonal } else { FactorPartition::Tiles(count) };
    counts.iter().map(|pair| pair.map(parse_tiling)).collect()
}

impl TensorOptimizer {
    fn get_optimizer(&mut self) -> &mut Optimizer<TorchBackend> {
        self.optimizer.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl TensorOptimizer {
    #[new]
    fn new(
        kernels: Bound<'_, PyAny>,
        shapes: Vec<(usize, usize)>,
        tiles: Option<Vec<[usize; 2]>>,
        settings: Config<'_>,
    ) -> Result<Self> {
        let (backend, blocks) = (TorchBackend::new(kernels)?, create_blocks(&shapes));
        let (options, settings) = parse_optimizer_settings(&settings)?;
        let rule = create_optimizer_config(options, TorchProblem::default());
        let optimizer = match tiles {
            Some(tiles) => Optimizer::tiled(backend.clone(), &blocks, &parse_tilings(&tiles), settings, rule)?,
            None => Optimizer::new(backend.clone(), &blocks, settings, rule)?,
        };
        Ok(Self { backend, blocks, options, optimizer: Mutex::new(optimizer) })
    }

    /// Raises `ValueError` if a setting is out of range, or is not supported by the step-size rule.
    #[staticmethod]
    fn check_settings(settings: Config<'_>) -> Result<()> {
        let (options, _) = parse_optimizer_settings(&settings)?;
        Ok(create_optimizer_config(options, TorchProblem::default()).check()?)
    }

    /// The constants of `natgrad::defaults::torch` that Python applies itself.
    #[staticmethod]
    fn get_defaults(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
        create_defaults_dict(py)
    }

    /// For each block, the tile counts of its two factors and their total number of entries.
    #[staticmethod]
    fn fit_tiles(
        shapes: Vec<(usize, usize)>,
        tiles: Vec<[usize; 2]>,
        max_tile_dim: usize,
        max_entry_count: usize,
    ) -> Vec<([usize; 2], usize)> {
        let mut tilings = parse_tilings(&tiles);
        fit_tiles(&create_blocks(&shapes), &mut tilings, max_tile_dim, max_entry_count);
        let count_tiles = |tiling| if let FactorPartition::Tiles(count) = tiling { count } else { 0 };
        let describe_block = |([a, g], (rows, columns)): ([FactorPartition; 2], _)| {
            ([a, g].map(count_tiles), a.count_entries(rows) + g.count_entries(columns))
        };
        tilings.into_iter().zip(shapes).map(describe_block).collect()
    }

    /// Returns the outcome, the KL divergence, the trial count and the damping.
    /// The keyword arguments after `lr` are the fields of [`TorchProblem`].
    #[pyo3(signature = (probe, *, lr, inverse_update_period, variable_count, row_count, variance, has_stale_layer))]
    #[expect(clippy::too_many_arguments, reason = "they are keyword-only in Python")]
    fn step(
        &mut self,
        probe: Bound<'_, PyAny>,
        lr: f64,
        inverse_update_period: u64,
        variable_count: f64,
        row_count: f64,
        variance: f64,
        has_stale_layer: bool,
    ) -> Result<(&'static str, f64, u32, f64)> {
        let Self { backend, blocks, options, optimizer } = self;
        let optimizer = optimizer.get_mut().unwrap_or_else(PoisonError::into_inner);
        let problem = TorchProblem { inverse_update_period, variable_count, row_count, variance, has_stale_layer };
        optimizer.rule = Rule { rate: lr, ..create_optimizer_config(*options, problem) };
        let batch = probe.getattr("batch")?;
        // Counting the rows can take a forward pass, and only a curvature update needs the count.
        let batch_row_count = if optimizer.is_curvature_update_due() { batch.getattr("rows")?.extract()? } else { 1 };
        let step = optimizer.step(&mut PythonProbe {
            batch: PythonBatch {
                backend,
                blocks,
                batch: batch.unbind(),
                row_count: batch_row_count,
                layer_io: Vec::new(),
            },
            gradient: Tensor::from_iterable(&probe.call_method0("gradient")?)?,
            loss: probe.getattr("loss")?.extract()?,
            probe: probe.unbind(),
        })?;
        // This frees the scratch tensors until the next step.
        optimizer.carried()?;
        let outcome = match step.outcome {
            Outcome::Accepted => "taken",
            Outcome::NonFiniteBatch => "not-finite",
            Outcome::Singular => "singular",
            Outcome::Rejected => "undone",
        };
        Ok((outcome, step.kl, step.trial_count, step.damping))
    }

    /// The scalar state as JSON, and the state matrices. A matrix that is still zero is `None`.
    fn state(&mut self, py: Python<'_>) -> Result<(String, Vec<Option<Py<PyAny>>>)> {
        let counters = serde_json::to_string(&self.get_optimizer().counters()?)?;
        let matrices = self.get_optimizer().carried()?.into_iter();
        Ok((counters, matrices.map(|matrix| matrix.entries().map(|entries| entries.clone_ref(py))).collect()))
    }

    fn restore(&mut self, counters: &str, matrices: Vec<Option<Bound<'_, PyAny>>>) -> Result<()> {
        self.get_optimizer().restore(serde_json::from_str(counters)?)?;
        let slots = self.get_optimizer().carried()?;
        if slots.len() != matrices.len() {
            let (actual, expected) = (matrices.len(), slots.len());
            let message =
                format!("the saved state is corrupt: it has {actual} matrices, and its layers need {expected}");
            return Err(PyValueError::new_err(message).into());
        }
        for (slot, matrix) in slots.into_iter().zip(matrices) {
            if let Some(matrix) = matrix {
                *slot = Tensor::from_python(matrix)?;
            }
        }
        Ok(())
    }
}
