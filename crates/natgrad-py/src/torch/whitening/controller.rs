//! The step-size controller, and the steps that it sizes.

use std::collections::HashMap;

use natgrad::linalg::stack::Norms;
use natgrad::whitening::{Controller, LearningRatePhase, Measurement, STATE_TENSOR_COUNT, State, StepScalars};
use pyo3::prelude::*;

use super::device::{DeviceStack, Tensor};
use super::{BasisUpdatePair, host, parse_basis_update};
use crate::error::Result;

/// Blocks are identified by the indices that `WhiteningPlanner::add_blocks` returns.
#[pyclass(module = "natgrad._native")]
pub struct WhiteningController(pub(super) Controller);

fn parse_phase((is_rising, is_scheduled): (bool, bool)) -> LearningRatePhase {
    LearningRatePhase { is_rising, is_scheduled }
}

#[pymethods]
impl WhiteningController {
    #[new]
    fn new(momentum: Option<f64>) -> Self {
        Self(Controller::new(momentum))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(serde_json::from_str(text)?))
    }

    fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.0)?)
    }

    fn list_step_counts(&self) -> Vec<u64> {
        self.0.iter_step_counts().collect()
    }

    fn compute_step_size(&self, index: usize) -> f64 {
        self.0.compute_step_size(index)
    }

    /// The basis updates that follow the next step, for those of the blocks that have one.
    fn find_basis_updates(&self, indices: Vec<usize>) -> HashMap<usize, BasisUpdatePair> {
        let find_update = |index| self.0.create_schedule(index).basis_update.map(|update| (index, update));
        indices
            .into_iter()
            .filter_map(find_update)
            .map(|(index, update)| (index, (update.iteration_count, update.damping)))
            .collect()
    }

    /// Returns false if a gradient is not finite. The arrays are all float64 if `is_double`, and else float32.
    fn take_host_step(
        &mut self,
        blocks: Bound<'_, PyAny>,
        is_double: bool,
        phase: (bool, bool),
        thread_count: usize,
    ) -> Result<bool> {
        let take_step = if is_double { host::take_step::<f64> } else { host::take_step::<f32> };
        take_step(&mut self.0, &blocks, parse_phase(phase), thread_count)
    }

    #[staticmethod]
    fn update_host_bases(blocks: Bound<'_, PyAny>, is_double: bool, thread_count: usize) -> Result<()> {
        let update_bases = if is_double { host::update_bases::<f64> } else { host::update_bases::<f32> };
        update_bases(&blocks, thread_count)
    }

    /// The fields of `StepBounds` for each pair of an index and a learning rate.
    fn compute_bounds(&self, blocks: Vec<(usize, f64)>) -> Vec<[f64; 4]> {
        let bounds = blocks.into_iter().map(|(index, learning_rate)| self.0.compute_bounds(index, learning_rate));
        bounds.map(|x| [x.clipping_threshold, x.clipping_norm, x.update_norm, x.min_direction_norm]).collect()
    }

    /// Steps on a stack whose blocks all have the step count of the one at `index`. `scalars` has the fields of
    /// `StepScalars`. Returns the fields of `Norms`, whose values `record_step` needs later.
    fn take_device_step<'py>(
        &self,
        index: usize,
        kernels: Bound<'py, PyAny>,
        mut state: [Tensor<'py>; STATE_TENSOR_COUNT],
        mut parameters: Tensor<'py>,
        gradient: Tensor<'py>,
        scalars: [Tensor<'py>; 3],
    ) -> Result<[Tensor<'py>; 5]> {
        let [gradient_scale, update_norm, min_direction_norm] = &scalars;
        let (backend, scalars) =
            (DeviceStack::new(kernels)?, StepScalars { gradient_scale, update_norm, min_direction_norm });
        let schedule = self.0.create_schedule(index);
        let norms =
            State::from_array(state.each_mut()).take_step(&backend, &mut parameters, &gradient, &schedule, scalars)?;
        Ok(norms.into_array().map(|scalar| *scalar))
    }

    #[staticmethod]
    fn update_device_bases<'py>(
        kernels: Bound<'py, PyAny>,
        mut state: [Tensor<'py>; STATE_TENSOR_COUNT],
        update: BasisUpdatePair,
    ) -> Result<()> {
        Ok(State::from_array(state.each_mut()).update_bases(&DeviceStack::new(kernels)?, parse_basis_update(update))?)
    }

    /// Ends a device step. Each block has its gradient norm and the results of `take_device_step`.
    fn record_step(&mut self, indices: Vec<usize>, values: Vec<[f64; 6]>, phase: (bool, bool)) {
        let measurements = indices.into_iter().zip(values).map(|(index, [gradient_norm, norms @ ..])| Measurement {
            index,
            gradient_norm,
            norms: Norms::from_array(norms),
        });
        self.0.record_step(&Vec::from_iter(measurements), parse_phase(phase));
    }
}
