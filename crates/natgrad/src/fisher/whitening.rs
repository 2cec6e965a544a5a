//! [Kronecker whitening](crate::whitening) as a structure of the [`Optimizer`](crate::Optimizer), whose step-size rules
//! and momentum then apply to it.
//!
//! The second moment C of the gradients of n rows is about the empirical Fisher over n. The direction is
//! (nC)^(−1/2)·g, with the damping added to the RMS eigenvalue of that root.

use std::any::Any;

use crate::defaults::whitening::FACTORS;
use crate::linalg::Block;
use crate::linalg::backend::Backend;
use crate::linalg::stack::{CpuStack, StackBackend, Tiling};
use crate::whitening::{
    Budget, STATE_TENSOR_COUNT, Schedule, Shape, State, allocate_state, compute_norm, count_rotation_cost,
};
use crate::{Error, Matrix, Real, Result};

struct BlockState<M> {
    tilings: [Tiling; 2],
    tensors: [M; STATE_TENSOR_COUNT],
    /// The number of gradients so far, as a 1 × 1 matrix so that checkpoints hold it.
    step_count: M,
}

pub(super) struct Whitening<B: Backend> {
    blocks: Vec<BlockState<B::Matrix>>,
    /// The rows of the current batch.
    row_count: usize,
    damping: f64,
    /// The weight of the current batch, which is 0 if its loss is not finite. It is `None` when a step solves for the
    /// same gradient again, at another damping.
    batch_weight: Option<f64>,
}

impl<B: Backend> Whitening<B> {
    pub fn new(backend: &B, blocks: &[Block]) -> Result<Self> {
        let shapes =
            Vec::from_iter(blocks.iter().map(|block| Shape::from_tensor_dims(&[block.rows, block.columns], false)));
        let create_block = |tilings| {
            let tensors =
                allocate_state::<f64>(tilings).iter().map(|x| backend.upload(x)).collect::<Result<Vec<_>>>()?;
            let Ok(tensors) = tensors.try_into() else { unreachable!("there is a matrix for each tensor") };
            Ok(BlockState { tilings, tensors, step_count: backend.upload(&Matrix::zeros(1, 1))? })
        };
        let blocks =
            Budget::default().create_plan(&shapes).tilings.into_iter().map(create_block).collect::<Result<_>>()?;
        Ok(Self { blocks, row_count: 1, damping: 0.0, batch_weight: None })
    }

    /// Prepares the next [`solve`](Self::solve).
    pub fn begin_solve(&mut self, row_count: usize, damping: f64, batch_weight: Option<f64>) {
        (self.row_count, self.damping, self.batch_weight) = (row_count, damping, batch_weight);
    }

    /// The tiles of a diagonal factor are empty, and are left out.
    pub fn state_tensors_mut(&mut self, backend: &B) -> Vec<&mut B::Matrix> {
        let tensors = self.blocks.iter_mut().flat_map(|block| block.tensors.iter_mut().chain([&mut block.step_count]));
        tensors.filter(|tensor| backend.shape(tensor).1 > 0).collect()
    }

    /// out ← the direction for `gradient`. For one that is not finite it is NaN, and the factors are unchanged.
    pub fn solve(&mut self, backend: &B, gradient: &[B::Matrix], out: &mut [B::Matrix]) -> Result<()> {
        if backend.entry_bytes() == size_of::<f32>() {
            self.solve_on_host::<f32>(backend, gradient, out)
        } else {
            self.solve_on_host::<f64>(backend, gradient, out)
        }
    }

    fn solve_on_host<T: Real>(&mut self, backend: &B, gradient: &[B::Matrix], out: &mut [B::Matrix]) -> Result<()> {
        let is_finite = gradient.iter().try_fold(self.batch_weight != Some(0.0), |is_finite, block| {
            Result::Ok(is_finite && compute_norm(get_host_entries::<T>(block)?).is_finite())
        })?;
        let (row_count, damping, is_new_gradient) = (self.row_count, self.damping, self.batch_weight.is_some());
        let cost = self.blocks.iter().map(|block| count_rotation_cost(block.tilings)).sum();
        backend.for_each(&mut Vec::from_iter(self.blocks.iter_mut().zip(out)), cost, |index, (block, out)| {
            let (gradient, out) = (get_host_entries::<T>(&gradient[index])?, get_host_entries_mut(*out)?);
            out.fill(if is_finite { T::ZERO } else { T::nan() });
            if is_finite { block.solve(gradient, out, row_count, damping, is_new_gradient) } else { Ok(()) }
        })
    }
}

impl<M: Any> BlockState<M> {
    fn solve<T: Real>(
        &mut self,
        gradient: &[T],
        out: &mut [T],
        row_count: usize,
        damping: f64,
        is_new: bool,
    ) -> Result<()> {
        let step_count = &mut get_host_entries_mut::<T>(&mut self.step_count)?[0];
        let mut schedule =
            Schedule::new(step_count.as_f64() as u64, FACTORS.basis_update_period, FACTORS.average_weight, 0.0);
        if is_new {
            *step_count += T::ONE;
        } else {
            schedule = Schedule { eigenvalue_weight: 0.0, moment_weight: None, basis_update: None, ..schedule };
        }
        // `get_host_entries_mut` has just succeeded on a matrix of the same type.
        let tensors = self.tensors.each_mut().map(|tensor| get_host_entries_mut(tensor).unwrap_or_default());
        let (backend, mut state) = (CpuStack::new(self.tilings), State::from_array(tensors));
        let (direction, _) = state.compute_direction(&backend, gradient, &[T::ONE], &schedule)?;
        let second_moment =
            state.factors[0].eigenvalues.iter().map(|x| x.as_f64()).sum::<f64>() / gradient.len() as f64;
        let divisor = (row_count as f64 * second_moment).sqrt() + damping;
        let scale = T::from_f64(if divisor > f32::MIN_POSITIVE.into() { -1.0 / divisor } else { 0.0 });
        backend.subtract_rotated(out, direction, &[scale], state.get_bases())?;
        schedule.basis_update.map_or(Ok(()), |update| state.update_bases(&backend, update))
    }
}

fn create_backend_error() -> Error {
    Error::Unsupported("this optimizer supports the whitening structure only on the Cpu backend: use kfac".into())
}

fn get_host_entries<T: Real>(matrix: &dyn Any) -> Result<&[T]> {
    matrix.downcast_ref().map(Matrix::as_slice).ok_or_else(create_backend_error)
}

fn get_host_entries_mut<T: Real>(matrix: &mut dyn Any) -> Result<&mut [T]> {
    matrix.downcast_mut().map(Matrix::as_mut_slice).ok_or_else(create_backend_error)
}
