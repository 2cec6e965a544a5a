//! The Kronecker factors of a stack of blocks, and the whitened momentum.

use super::schedule::{BasisUpdate, Schedule};
use crate::Result;
use crate::defaults::whitening::FACTORS;
use crate::linalg::stack::{Norms, Side, StackBackend, Tiling};

/// One Kronecker factor C, with approximate eigenvectors Q. The basis and the moment of a diagonal factor are empty.
#[derive(Debug)]
pub struct Factor<T> {
    /// The tiles of Q.
    pub basis: T,
    /// The tiles of QᵀCQ, which is nearly diagonal.
    pub moment: T,
    /// The diagonal of QᵀCQ. Unlike `moment`, it is updated at every step.
    pub eigenvalues: T,
    /// The reciprocals of the damped eigenvalues, after division by their mean.
    pub precisions: T,
}

/// The tensors that persist from one step to the next.
#[derive(Debug)]
pub struct State<T> {
    /// The moving average of the gradient, in the factors' eigenbases.
    pub momentum: T,
    /// The left and right factors.
    pub factors: [Factor<T>; 2],
}

/// How a tensor of a [`State`] starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitialValue {
    /// Every entry is 0.
    Zeros,
    /// Every entry is 1.
    Ones,
    /// Every tile is the identity.
    Identity,
}

/// The number of tensors in a [`State`].
pub const STATE_TENSOR_COUNT: usize = 9;

/// The name, the shape for one block and the initial value of each tensor, in the order of [`State::from_array`].
/// The names and shapes are part of the file formats.
pub fn describe_state([left, right]: [Tiling; 2]) -> [(&'static str, Vec<usize>, InitialValue); STATE_TENSOR_COUNT] {
    use InitialValue::{Identity, Ones, Zeros};
    let get_tile_shape = |tiling: Tiling| {
        vec![if tiling.is_dense() { tiling.count_tiles() } else { 0 }, tiling.tile_dim, tiling.tile_dim]
    };
    let (rows, columns) = (left.padded_dim(), right.padded_dim());
    [
        ("momentum", vec![rows, columns], Zeros),
        ("left_basis", get_tile_shape(left), Identity),
        ("left_moment", get_tile_shape(left), Zeros),
        ("left_eigenvalues", vec![rows, 1], Zeros),
        ("left_precisions", vec![rows, 1], Ones),
        ("right_basis", get_tile_shape(right), Identity),
        ("right_moment", get_tile_shape(right), Zeros),
        ("right_eigenvalues", vec![1, columns], Zeros),
        ("right_precisions", vec![1, columns], Ones),
    ]
}

impl<T> State<T> {
    /// The state with these tensors, in the order of [`describe_state`].
    pub fn from_array([momentum, a, b, c, d, e, f, g, h]: [T; STATE_TENSOR_COUNT]) -> Self {
        let create_factor =
            |[basis, moment, eigenvalues, precisions]: [T; 4]| Factor { basis, moment, eigenvalues, precisions };
        Self { momentum, factors: [create_factor([a, b, c, d]), create_factor([e, f, g, h])] }
    }
}

/// The scalars that size one step, for each block.
#[derive(Clone, Copy, Debug)]
pub struct StepScalars<S> {
    /// Multiplies the gradient, so that its norm is about 1.
    pub gradient_scale: S,
    /// The norm of the update.
    pub update_norm: S,
    /// A whitened momentum with a smaller norm gives a proportionally smaller update.
    pub min_direction_norm: S,
}

impl<Tensor: ?Sized> State<&mut Tensor> {
    /// Adds `gradient` to the statistics, and subtracts the normalized, whitened momentum from `parameters`.
    pub fn take_step<B: StackBackend<Tensor = Tensor>>(
        &mut self,
        backend: &B,
        parameters: &mut Tensor,
        gradient: &Tensor,
        schedule: &Schedule,
        scalars: StepScalars<&Tensor>,
    ) -> Result<Norms<B::Owned>> {
        let (direction, norms) = self.compute_direction(backend, gradient, scalars.gradient_scale, schedule)?;
        let scale = backend.divide_bounded(scalars.update_norm, &norms.result, scalars.min_direction_norm)?;
        backend.subtract_rotated(parameters, direction, &scale, self.get_bases())?;
        Ok(norms)
    }

    /// Adds `gradient_scale`·`gradient` to the statistics. Returns the whitened Nesterov momentum in the eigenbases.
    pub fn compute_direction<B: StackBackend<Tensor = Tensor>>(
        &mut self,
        backend: &B,
        gradient: &Tensor,
        gradient_scale: &Tensor,
        schedule: &Schedule,
    ) -> Result<(B::Owned, Norms<B::Owned>)> {
        let mut rotated = backend.rotate(gradient, gradient_scale, self.get_bases())?;
        self.update_factors(backend, &rotated, schedule)?;
        let precisions = self.factors.each_ref().map(|factor| &*factor.precisions);
        let weights = [1.0 - schedule.momentum, 1.0 - schedule.momentum.powi(2)];
        let norms = backend.average_and_scale(self.momentum, weights, &mut rotated, precisions)?;
        Ok((rotated, norms))
    }

    /// Each factor averages the Gram matrix of the gradient, after whitening by the other factor.
    fn update_factors<B: StackBackend<Tensor = Tensor>>(
        &mut self,
        backend: &B,
        rotated: &Tensor,
        schedule: &Schedule,
    ) -> Result<()> {
        let [left, right] = &mut self.factors;
        let tilings = backend.get_tilings();
        if let Some(weight) = schedule.moment_weight {
            let sides = [(&mut *left.moment, &*right.precisions), (&mut *right.moment, &*left.precisions)];
            for (side, (moment, other_precisions)) in Side::BOTH.into_iter().zip(sides) {
                if tilings[side as usize].is_dense() {
                    backend.average_gram(side, moment, weight, rotated, other_precisions)?;
                }
            }
        }
        let eigenvalues = [&mut *left.eigenvalues, &mut *right.eigenvalues];
        backend.average_squares(
            eigenvalues,
            schedule.eigenvalue_weight,
            rotated,
            [left.precisions, right.precisions],
        )?;
        // The only eigenvalue of a side of dimension 1 equals its mean.
        for (factor, _) in self.factors.iter_mut().zip(tilings).filter(|(_, tiling)| tiling.dim > 1) {
            backend.invert_normalized(factor.precisions, factor.eigenvalues, schedule.damping)?;
        }
        Ok(())
    }

    /// Refines the eigenbases by orthogonal iteration, and expresses the moments and the momentum in the new ones.
    pub fn update_bases<B: StackBackend<Tensor = Tensor>>(&mut self, backend: &B, update: BasisUpdate) -> Result<()> {
        for (side, factor) in Side::BOTH.into_iter().zip(&mut self.factors) {
            if !backend.get_tilings()[side as usize].is_dense() {
                continue;
            }
            for _ in 0..update.iteration_count {
                let shifted = backend.shift_and_sort(side, factor.moment, FACTORS.orthogonal_iteration_shift)?;
                let iterate = backend.multiply_tiles(side, factor.basis, false, &shifted)?;
                let basis = backend.orthonormalize(side, &iterate, factor.basis)?;
                let rotation = backend.multiply_tiles(side, factor.basis, true, &basis)?;
                let half_rotated = backend.multiply_tiles(side, factor.moment, false, &rotation)?;
                backend.copy(factor.moment, &*backend.multiply_tiles(side, &rotation, true, &half_rotated)?)?;
                backend.copy(factor.basis, &basis)?;
                backend.rotate_side(side, self.momentum, &rotation)?;
            }
            backend.copy_diagonal(side, factor.eigenvalues, factor.moment)?;
            backend.invert_normalized(factor.precisions, factor.eigenvalues, update.damping)?;
        }
        Ok(())
    }

    /// The tiles of the left and right eigenbases.
    pub fn get_bases(&self) -> [&Tensor; 2] {
        self.factors.each_ref().map(|factor| &*factor.basis)
    }
}
