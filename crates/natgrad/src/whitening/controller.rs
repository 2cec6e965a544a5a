//! The automatic step size, from gradients alone. "The step size" in `docs/whitening.md` has the formulas.
//!
//! The controller runs on the host, on a few scalars for each block. It sizes a step from the steps before it, so a
//! device can send those scalars without being waited for.

use serde::{Deserialize, Serialize};

use super::plan::Shape;
use super::schedule::Schedule;
use super::weight_scale::WeightScale;
use crate::defaults::whitening::{FACTORS, STEP_SIZE};
use crate::linalg::stack::Norms;

/// A norm below this counts as 0. Its reciprocal is finite in single precision.
const MIN_NORM: f64 = 1e-30;

/// The scalar state of one block. The serialized names are part of the file formats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct BlockState {
    entry_count: usize,
    /// Whether other processes lack this block. It then has no say in the step size that they must all agree on.
    is_local: bool,
    weight_scale: WeightScale,
    basis_update_period: u64,
    step_count: u64,
    /// The moving RMS of the clipped gradient's norm.
    gradient_norm: f64,
    /// The latest norm of the gradient.
    last_gradient_norm: f64,
    /// The moving mean of the reciprocal kurtosis of the whitened gradient: ⅓ for a normal one, and less if it is
    /// sparse.
    density: f64,
    /// The moving mean of the whitened gradient's norm, and its latest value.
    mean_whitened_norm: f64,
    last_whitened_norm: f64,
}

/// The host's part of the scalars that size one block's step.
#[derive(Clone, Copy, Debug)]
pub struct StepBounds {
    /// The gradient is multiplied by `clipping_threshold`/max(its norm, `clipping_norm`).
    pub clipping_threshold: f64,
    /// See `clipping_threshold`.
    pub clipping_norm: f64,
    /// As in [`StepScalars`](super::StepScalars).
    pub update_norm: f64,
    /// As in [`StepScalars`](super::StepScalars).
    pub min_direction_norm: f64,
}

/// What one step has measured on one block.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// The index of the block.
    pub index: usize,
    /// The norm of the gradient, before any scaling.
    pub gradient_norm: f64,
    /// The result of [`State::take_step`](super::State::take_step).
    pub norms: Norms<f64>,
}

/// The learning rate of one step, as the controller needs to know it.
#[derive(Clone, Copy, Debug)]
pub struct LearningRatePhase {
    /// Whether it is higher than at any earlier step. Consistent gradients then only reflect the warm-up.
    pub is_rising: bool,
    /// Whether a schedule will decay it. Otherwise the step size decays faster by itself.
    pub is_scheduled: bool,
}

/// Chooses the step size of every block. The serialized names are part of the file formats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Controller {
    /// The user's decay of momentum.
    momentum: Option<f64>,
    blocks: Vec<BlockState>,
    /// The moving mean of the gradient noise.
    noise: f64,
    /// The sum of the gradient noise over all steps, which decays the step size.
    accumulated_noise: f64,
    /// The moving mean of the cosine between the whitened gradient and the whitened momentum.
    mean_cosine: f64,
    /// The logarithm of the factor by which overshooting and consistent gradients have changed the step size.
    log_gain: f64,
}

impl Controller {
    /// A controller without blocks. `momentum` replaces the automatic decay of momentum.
    pub fn new(momentum: Option<f64>) -> Self {
        Self { momentum, ..Self::default() }
    }

    /// Adds a block, and returns its index. `is_local` says that the replicas of this controller in other processes
    /// lack it.
    pub fn add_block(
        &mut self,
        shape: Shape,
        weight_scale: WeightScale,
        basis_update_period: u64,
        is_local: bool,
    ) -> usize {
        self.blocks.push(BlockState {
            entry_count: shape.count_entries(),
            weight_scale,
            basis_update_period,
            step_count: 0,
            is_local,
            gradient_norm: 0.0,
            last_gradient_norm: 0.0,
            density: 1.0,
            mean_whitened_norm: 0.0,
            last_whitened_norm: 0.0,
        });
        self.blocks.len() - 1
    }

    /// The number of steps that each block has taken.
    pub fn iter_step_counts(&self) -> impl ExactSizeIterator<Item = u64> {
        self.blocks.iter().map(|block| block.step_count)
    }

    /// The RMS of a block's next update at a learning rate of 1.
    pub fn compute_step_size(&self, index: usize) -> f64 {
        let block = &self.blocks[index];
        let warmup_factor = f64::min(1.0, (block.step_count + 1) as f64 / STEP_SIZE.warmup_step_count);
        let noise_divisor = (1.0 + self.noise / STEP_SIZE.noise_scale) * self.compute_decay_divisor().powi(2);
        let density_factor = f64::min(1.0, block.density / STEP_SIZE.dense_threshold);
        let block_factor = block.weight_scale.current * warmup_factor * density_factor;
        STEP_SIZE.relative_step_size * block_factor * self.log_gain.exp() / noise_divisor.sqrt()
    }

    fn compute_decay_divisor(&self) -> f64 {
        (1.0 + self.accumulated_noise / STEP_SIZE.accumulated_noise_scale).sqrt()
    }

    /// Smaller steps change the gradient's distribution more slowly, so the moving averages get longer.
    fn compute_average_weight(&self, initial_weight: f64, min_weight: f64) -> f64 {
        min_weight.max(initial_weight / self.compute_decay_divisor())
    }

    /// The work on a block in its next step.
    pub fn create_schedule(&self, index: usize) -> Schedule {
        let BlockState { step_count, basis_update_period, .. } = self.blocks[index];
        let momentum = 1.0 - self.compute_average_weight(1.0 - STEP_SIZE.momentum, 1.0 - STEP_SIZE.max_momentum);
        let average_weight = self.compute_average_weight(FACTORS.average_weight, FACTORS.min_average_weight);
        Schedule::new(step_count, basis_update_period, average_weight, self.momentum.unwrap_or(momentum))
    }

    /// The bounds of a block's next step.
    pub fn compute_bounds(&self, index: usize, learning_rate: f64) -> StepBounds {
        let block = &self.blocks[index];
        let clipping_threshold = if block.gradient_norm > 0.0 { STEP_SIZE.gradient_clipping_threshold } else { 1.0 };
        StepBounds {
            clipping_threshold,
            clipping_norm: f64::max(clipping_threshold * block.gradient_norm, MIN_NORM),
            update_norm: learning_rate * self.compute_step_size(index) * (block.entry_count as f64).sqrt(),
            min_direction_norm: f64::max(STEP_SIZE.min_direction_fraction * block.mean_whitened_norm, MIN_NORM.sqrt()),
        }
    }

    /// Ends a step, given its measurements of the blocks that had a gradient. They must all be finite.
    pub fn record_step(&mut self, measurements: &[Measurement], phase: LearningRatePhase) {
        // Means over the blocks. Larger blocks count more, since their measurements are more precise.
        let (mut total_weight, mut cosine, mut noise, mut log_growth) = (0.0, 0.0, 0.0, 0.0);
        for &Measurement { index, gradient_norm, norms } in measurements {
            let average_weight = self.create_schedule(index).eigenvalue_weight;
            let block = &mut self.blocks[index];
            if [norms.average, norms.sample, block.last_whitened_norm, block.gradient_norm].iter().all(|&x| x > 0.0) {
                let weight =
                    f64::from(!block.is_local) * (block.entry_count as f64).powf(STEP_SIZE.block_weight_exponent);
                total_weight += weight;
                let block_cosine = norms.inner_product / (norms.average * norms.sample);
                block.weight_scale.adapt(if phase.is_rising { block_cosine.min(0.0) } else { block_cosine });
                cosine += weight * block_cosine;
                noise += weight * (norms.sample / block.last_whitened_norm).ln().powi(2).min(1.0);
                log_growth += weight * (gradient_norm / block.gradient_norm).ln();
            }
            block.record_step(gradient_norm, norms, average_weight);
        }
        if total_weight > 0.0 {
            self.record_noise(noise / total_weight, phase);
            self.adapt_gain(cosine / total_weight, log_growth / total_weight, phase);
        }
    }

    fn record_noise(&mut self, noise: f64, phase: LearningRatePhase) {
        self.noise += STEP_SIZE.noise_average_weight * (noise - self.noise);
        let multiplier = if phase.is_scheduled { 1.0 } else { STEP_SIZE.unscheduled_noise_multiplier };
        self.accumulated_noise += STEP_SIZE.min_noise.max(multiplier * noise);
    }

    /// A gradient that opposes the momentum or explodes shows that the last steps were too long.
    fn adapt_gain(&mut self, cosine: f64, log_growth: f64, phase: LearningRatePhase) {
        self.mean_cosine += STEP_SIZE.cosine_average_weight * (cosine - self.mean_cosine);
        let overshoot = f64::max(-cosine.max(self.mean_cosine) - STEP_SIZE.overshoot_cosine, 0.0);
        let undershoot = f64::max(cosine.min(self.mean_cosine) - STEP_SIZE.undershoot_cosine, 0.0);
        let explosion = (log_growth - STEP_SIZE.gradient_clipping_threshold.ln()).clamp(0.0, 1.0);
        let max_increase = if phase.is_rising { 0.0 } else { STEP_SIZE.max_log_gain_increase };
        self.log_gain += max_increase.min(STEP_SIZE.undershoot_rate * undershoot)
            - STEP_SIZE.overshoot_rate * overshoot
            - STEP_SIZE.explosion_rate * explosion
            - STEP_SIZE.gain_reversion_rate * self.log_gain;
        self.log_gain = self.log_gain.clamp(-STEP_SIZE.max_gain.ln(), STEP_SIZE.max_gain.ln());
    }
}

impl BlockState {
    fn record_step(&mut self, gradient_norm: f64, norms: Norms<f64>, average_weight: f64) {
        let previous_norm = std::mem::replace(&mut self.last_gradient_norm, gradient_norm);
        self.step_count += 1;
        self.last_whitened_norm = norms.sample;
        if gradient_norm <= MIN_NORM {
            return;
        }
        if self.gradient_norm == 0.0 {
            (self.gradient_norm, self.mean_whitened_norm) = (gradient_norm, norms.sample);
        }
        // One large gradient is an outlier, and two in a row are the new scale.
        let (clipping_norm, sustained_norm) =
            (STEP_SIZE.gradient_clipping_threshold * self.gradient_norm, gradient_norm.min(previous_norm));
        self.gradient_norm = if sustained_norm > clipping_norm {
            sustained_norm
        } else {
            (self.gradient_norm * (1.0 - average_weight).sqrt())
                .hypot(gradient_norm.min(clipping_norm) * average_weight.sqrt())
        };
        self.mean_whitened_norm += average_weight * (norms.sample - self.mean_whitened_norm);
        if norms.sample_4 > 0.0 {
            self.density +=
                average_weight * ((norms.sample / norms.sample_4).powi(4) / self.entry_count as f64 - self.density);
        }
    }
}
