//! An optimizer for matrices in host memory that needs only their gradients.

use super::controller::{Controller, LearningRatePhase};
use super::host::{HostBlock, HostState, allocate_state, take_host_step, update_host_bases};
use super::plan::{Budget, Shape};
use super::preconditioner::{STATE_TENSOR_COUNT, State};
use super::weight_scale::{ModelStatistics, WeightStatistics, compute_row_stride};
use crate::linalg::stack::Tiling;
use crate::optimizer::Outcome;
use crate::{Error, Matrix, Real, Result};

struct OwnedState<T> {
    tilings: [Tiling; 2],
    tensors: [Matrix<T>; STATE_TENSOR_COUNT],
}

impl<T: Real> OwnedState<T> {
    fn borrow_mut(&mut self) -> HostState<'_, T> {
        HostState { tilings: self.tilings, state: State::from_array(self.tensors.each_mut().map(Matrix::as_mut_slice)) }
    }
}

/// Minimizes any loss from its gradients, by Kronecker whitening with the automatic step size.
/// `docs/whitening.md` has an example.
pub struct WhiteningOptimizer<T> {
    controller: Controller,
    states: Vec<OwnedState<T>>,
    peak_learning_rate: f64,
}

impl<T: Real> WhiteningOptimizer<T> {
    /// Creates an optimizer for these initial parameters, which determine the size of the steps.
    pub fn new(parameters: &[Matrix<T>]) -> Result<Self> {
        if let Some(index) = parameters.iter().position(|matrix| matrix.as_slice().is_empty()) {
            return Err(Error::Setting(format!(
                "matrix {index} of the parameters is empty: give it at least one entry"
            )));
        }
        let shapes =
            Vec::from_iter(parameters.iter().map(|x| Shape::from_tensor_dims(&[x.rows(), x.columns()], false)));
        let statistics = Vec::from_iter(parameters.iter().zip(&shapes).map(|(matrix, &shape)| {
            let ([rows, columns], stride) = (shape.dims, compute_row_stride(shape));
            let get_entry = |row: usize, column: usize| matrix.as_slice()[row * stride * columns + column].as_f64();
            WeightStatistics::from_rows(shape, Matrix::from_fn(rows.div_ceil(stride), columns, get_entry))
        }));
        let (model, plan) = (ModelStatistics::new(&statistics, &[]), Budget::default().create_plan(&shapes));
        let mut controller = Controller::new(None);
        for (&shape, statistics) in shapes.iter().zip(&statistics) {
            controller.add_block(shape, statistics.compute_scale(&model), plan.basis_update_period, false);
        }
        let states = plan.tilings.into_iter().map(|tilings| OwnedState { tilings, tensors: allocate_state(tilings) });
        Ok(Self { controller, states: states.collect(), peak_learning_rate: 0.0 })
    }

    /// Updates `parameters`, unless a gradient is not finite. `learning_rate` multiplies the step: let it fall from 1
    /// to 0.
    pub fn step(
        &mut self,
        parameters: &mut [Matrix<T>],
        gradients: &[Matrix<T>],
        learning_rate: f64,
    ) -> Result<Outcome> {
        if !(0.0..f64::INFINITY).contains(&learning_rate) {
            return Err(Error::Setting(format!("learning_rate must be finite and >= 0, got {learning_rate}")));
        }
        self.check_sizes("parameters", parameters)?;
        self.check_sizes("gradients", gradients)?;
        let phase = LearningRatePhase {
            is_rising: learning_rate > self.peak_learning_rate,
            is_scheduled: learning_rate != self.peak_learning_rate,
        };
        self.peak_learning_rate = self.peak_learning_rate.max(learning_rate);
        let basis_update =
            self.controller.iter_step_counts().next().and_then(|_| self.controller.create_schedule(0).basis_update);
        let blocks = self.states.iter_mut().zip(parameters).zip(gradients).enumerate();
        let blocks = blocks.map(|(index, ((state, parameters), gradient))| HostBlock {
            index,
            parameters: parameters.as_mut_slice(),
            gradient: gradient.as_slice(),
            learning_rate,
            state: state.borrow_mut(),
        });
        let thread_count = rayon::current_num_threads();
        if !take_host_step(&mut self.controller, blocks.collect(), phase, thread_count)? {
            return Ok(Outcome::NonFiniteBatch);
        }
        if let Some(update) = basis_update {
            update_host_bases(
                self.states.iter_mut().map(|state| (state.borrow_mut(), update)).collect(),
                thread_count,
            )?;
        }
        Ok(Outcome::Accepted)
    }

    fn check_sizes(&self, name: &str, matrices: &[Matrix<T>]) -> Result<()> {
        let actual = Vec::from_iter(matrices.iter().map(|matrix| matrix.as_slice().len()));
        let expected = Vec::from_iter(self.states.iter().map(|state| state.tilings[0].dim * state.tilings[1].dim));
        if actual == expected {
            return Ok(());
        }
        Err(Error::Data(format!(
            "the {name} have {actual:?} entries: give matrices with {expected:?}, as at the start"
        )))
    }
}
