//! The weights of the moving averages and the damping at each step, and the steps at which work is due.

use crate::defaults::whitening::FACTORS;

/// The work on a block in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    /// The decay of Nesterov momentum.
    pub momentum: f64,
    /// The weight of the gradient in the eigenvalues.
    pub eigenvalue_weight: f64,
    /// The weight of the gradient in the moments, if they are updated.
    pub moment_weight: Option<f64>,
    /// What is added to the eigenvalues, as a fraction of their mean.
    pub damping: f64,
    /// The update of the eigenbases that follows the step, if one is due.
    pub basis_update: Option<BasisUpdate>,
}

/// An update of the eigenbases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BasisUpdate {
    /// The number of orthogonal iterations.
    pub iteration_count: usize,
    /// As in [`Schedule`].
    pub damping: f64,
}

impl Schedule {
    /// The schedule of step `step_index`, counted from 0. `average_weight` is the eventual weight of one gradient.
    ///
    /// The first gradients are averaged uniformly, with more damping and shorter periods.
    pub fn new(step_index: u64, basis_update_period: u64, average_weight: f64, momentum: f64) -> Self {
        let uniform_weight = 1.0 / (step_index + 1) as f64;
        let eigenvalue_weight = average_weight.max(uniform_weight);
        let damping = FACTORS.damping + uniform_weight.powi(2);
        let basis_period =
            basis_update_period.min((step_index / FACTORS.period_warmup_divisor + 1).next_power_of_two());
        let moment_period = basis_period.div_ceil(FACTORS.moment_updates_per_basis_update);
        let iteration_count = if step_index == 0 { FACTORS.initial_iteration_count } else { 1 };
        Self {
            momentum,
            eigenvalue_weight,
            moment_weight: step_index
                .is_multiple_of(moment_period)
                .then(|| 1.0 - (1.0 - eigenvalue_weight).powf(moment_period as f64)),
            damping,
            basis_update: step_index.is_multiple_of(basis_period).then_some(BasisUpdate { iteration_count, damping }),
        }
    }
}
