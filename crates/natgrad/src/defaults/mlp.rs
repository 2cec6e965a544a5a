//! The network, its initialization, the Fisher and the optimizer config for an MLP on a table.
//!
//! Unless a field names another source, its value was tuned on the generated problems of
//! `python benchmarks/run.py untuned --first-seed 0`, with the `training` and `small-tables` benchmarks as checks.

use super::optimizer::CURVATURE_SCHEDULE;
use crate::fisher::{Kind, Structure};
use crate::model::Activation;
use crate::optimizer::{Momentum, Renewal, Rule, StepSizeRule};

defaults! {
    /// The hidden layers. Heuristic, checked by the `small-tables`, `tables` and `default-training` benchmarks.
    pub(crate) NETWORK: NetworkDefaults {
        /// Fewer rows than this get `small_widths`.
        small_row_count: usize = 1000,
        /// The hidden widths for few rows.
        small_widths: &'static [usize] = &[64],
        /// The hidden widths from each number of input values (rows × inputs) on.
        widths_by_value_count: [(usize, &'static [usize]); 3] =
            [(0, &[64, 64]), (1_000_000, &[128, 64]), (10_000_000, &[256, 128])],
    }

    /// Gains on the uniform initialization of Glorot and Bengio (2010), "Understanding the difficulty of training deep
    /// feedforward neural networks".
    pub(crate) INITIALIZATION: InitializationDefaults {
        /// For the first and the last layer. A small gain starts from a smooth function that is nearly constant.
        outer_gain: f64 = 0.6,
        /// For a layer between two ReLUs, which halve the second moment of their input.
        relu_gain: f64 = 1.25,
        /// The largest gain of a first tanh layer. Checked by `a_product_among_irrelevant_inputs_is_learned`.
        max_tanh_gain: f64 = 2.0,
        /// The input counts for which a first tanh layer gets unit variance. With fewer inputs any initialization
        /// finds an interaction, and with hundreds none does.
        unit_variance_input_counts: [f64; 2] = [12.0, 64.0],
    }

    /// The structures that keep a moving average of the Fisher: K-FAC, EKFAC, block, dense and diagonal.
    pub(crate) KFAC: KfacDefaults {
        /// The rows in a batch.
        batch_size: usize = 512,
        /// The exact Fisher is used up to this many backward passes, and the Monte Carlo Fisher beyond.
        max_exact_pass_count: usize = 2,
        /// p in the damping λ = λ₀·target_count^p + c/row_count, where λ₀ is that of [`Rule::auto`].
        damping_target_exponent: f64 = 0.25,
        /// c in that formula. Fewer rows determine fewer directions.
        damping_row_coefficient: f64 = 15.0,
        /// a in the factor max(a·improvement², b/(1 + step)) on the KL limit. While the model is little better than a
        /// constant, a full step adds more noise than signal.
        kl_improvement_coefficient: f64 = 4.0,
        /// b in that formula.
        kl_warmup_coefficient: f64 = 2.0,
        /// The lower bound of that factor. Its upper bound is 1.
        min_kl_factor: f64 = 0.1,
        /// The threshold of layer-wise update clipping. See `update-clipping` in the `ablation` benchmark.
        max_relative_update_norm: f64 = 0.08,
    }

    /// The structures that hold the Fisher of the current batch: sample space and matrix-free.
    pub(crate) SAMPLE_SPACE: SampleSpaceDefaults {
        /// Rows × backward passes in a batch, which is the order of the matrix that each step factors.
        sample_count: usize = 256,
        /// The fewest rows in a default batch.
        min_batch_size: usize = 32,
        /// A larger `batch_size` selects K-FAC. Derived from the cubic cost of the factorization.
        max_batch_size: usize = 512,
        /// The exact Fisher is used up to this many backward passes.
        max_exact_pass_count: usize = 4,
        /// A batch determines one direction for each sample, which is too few for a larger network.
        max_parameter_count: usize = 20_000,
        /// A row costs several times as much as with K-FAC. A tanh network gains a far closer fit for that at any size,
        /// and a ReLU network only up to this many rows.
        max_relu_row_count: usize = 10_000,
        /// λ.
        damping: f64 = 2.0,
        /// The KL limit, in nats for each target.
        kl_limit: f64 = 1.0,
        /// The decay of SPRING momentum.
        momentum: f64 = 0.9,
        /// The relative residual at which conjugate gradient stops. A step needs only an inexact solve.
        cg_tolerance: f64 = 0.1,
        /// The most iterations of conjugate gradient.
        max_cg_iteration_count: usize = 30,
    }

    /// A `batch_size` below the default. Checked by `every_batch_size_learns_a_curve_and_a_disc`.
    pub(crate) SMALL_BATCH: SmallBatchDefaults {
        /// A batch with the fraction f < 1 of this many rows gets √f times the learning rate, 1/f² times the automatic
        /// rule's KL limit, and f times the weight and the period in the curvature EMA. It never gets sample space by default.
        reference_size: usize = 64,
    }

    /// The online rule. Heuristic, checked by `every_structure_learns_with_every_rule`.
    pub(crate) ONLINE: OnlineDefaults {
        /// With more damping, a learning rate of 1/t makes no progress.
        max_damping: f64 = 0.03,
    }
}

/// What the optimizer config of an MLP depends on.
#[derive(Clone, Copy)]
pub(crate) struct MlpProblem {
    pub structure: Structure,
    pub row_count: usize,
    pub target_count: usize,
    /// f of [`SMALL_BATCH`], at most 1.
    pub batch_fraction: f64,
    /// The step of the last validation.
    pub step: u64,
    /// The validation loss of a constant minus that of the model, in nats for each target.
    pub improvement: f64,
}

/// The optimizer config before the learning-rate schedule, without weight decay.
pub(crate) fn create_optimizer_config(rule: StepSizeRule, problem: MlpProblem) -> Rule {
    let automatic = create_automatic_config(problem);
    let kl_limit = Rule::auto().kl_limit * problem.target_count as f64;
    let config = match rule {
        StepSizeRule::Auto => automatic,
        _ => {
            Rule { step_size_rule: rule, renewal: Renewal::Amortized, kl_limit, ..Rule::fixed(1.0, automatic.damping) }
        }
    };
    if problem.batch_fraction < 1.0 { adapt_to_small_batch(config, problem.batch_fraction) } else { config }
}

/// Averages the noise of the gradient and of the Fisher over more steps.
fn adapt_to_small_batch(config: Rule, batch_fraction: f64) -> Rule {
    let curvature_period = (batch_fraction * CURVATURE_SCHEDULE.curvature_update_period as f64).ceil() as u64;
    // The KL divergence on a few rows is mostly their noise. Clipping it would scale each gradient by the inverse of its
    // residual, which biases a classifier towards the majority class.
    let kl_divisor = if config.step_size_rule == StepSizeRule::Auto { batch_fraction.powi(2) } else { 1.0 };
    Rule {
        rate: config.rate * batch_fraction.sqrt(),
        kl_limit: config.kl_limit / kl_divisor,
        renewal: Renewal::Periodic {
            measure: 1,
            observe: curvature_period,
            factor: CURVATURE_SCHEDULE.inverse_update_period,
        },
        curvature_ema_weight: config.curvature_ema_weight * batch_fraction,
        ..config
    }
}

fn create_automatic_config(
    MlpProblem { structure, row_count, target_count, step, improvement, .. }: MlpProblem,
) -> Rule {
    let (base, target_count) = (Rule::auto(), target_count as f64);
    if matches!(structure, Structure::SampleSpace | Structure::MatrixFree) {
        return Rule {
            damping: SAMPLE_SPACE.damping,
            kl_limit: SAMPLE_SPACE.kl_limit * target_count,
            momentum: Momentum::Spring(SAMPLE_SPACE.momentum),
            balanced: false,
            ..base
        };
    }
    let warmup_factor = KFAC.kl_warmup_coefficient / (1.0 + step as f64);
    let kl_factor = f64::max(KFAC.kl_improvement_coefficient * improvement * improvement, warmup_factor);
    let damping = base.damping * target_count.powf(KFAC.damping_target_exponent)
        + KFAC.damping_row_coefficient / row_count as f64;
    Rule {
        damping: if matches!(structure, Structure::Identity | Structure::Whitening) { 0.0 } else { damping },
        kl_limit: base.kl_limit * target_count * kl_factor.clamp(KFAC.min_kl_factor, 1.0),
        most_change: KFAC.max_relative_update_norm,
        ..base
    }
}

pub(crate) fn select_hidden_widths(row_count: usize, input_count: usize) -> Vec<usize> {
    let value_count = row_count.saturating_mul(input_count);
    let by_size = NETWORK.widths_by_value_count.iter().rfind(|&&(min_count, _)| value_count >= min_count);
    by_size.filter(|_| row_count >= NETWORK.small_row_count).map_or(NETWORK.small_widths, |&(_, widths)| widths).into()
}

/// `rank` is the number of backward passes that the exact Fisher takes.
pub(crate) fn select_fisher_type(structure: Structure, rank: usize) -> Kind {
    let max_pass_count = match structure {
        Structure::MatrixFree | Structure::Identity => usize::MAX,
        Structure::SampleSpace => SAMPLE_SPACE.max_exact_pass_count,
        _ => KFAC.max_exact_pass_count,
    };
    if rank <= max_pass_count { Kind::Exact } else { Kind::Sampled }
}

pub(crate) fn select_batch_size(structure: Structure, pass_count: usize) -> usize {
    match structure {
        Structure::SampleSpace => (SAMPLE_SPACE.sample_count / pass_count).max(SAMPLE_SPACE.min_batch_size),
        _ => KFAC.batch_size,
    }
}

/// The gain on Glorot's scale for the layer at `index`, in a network with at least one hidden layer.
pub(crate) fn compute_initial_gain(widths: &[usize], activation: Activation, index: usize) -> f64 {
    match activation {
        Activation::Tanh if index == 0 => compute_first_tanh_gain(widths[0] as f64, widths[1] as f64),
        _ if index == 0 || index == widths.len() - 2 => INITIALIZATION.outer_gain,
        Activation::Relu => INITIALIZATION.relu_gain,
        _ => 1.0,
    }
}

/// tanh is linear near 0, so an input that matters only in an interaction gets no gradient, and the group lasso removes
/// it. This gain moves the pre-activations towards unit variance, at the cost of a less smooth initial function.
fn compute_first_tanh_gain(input_count: f64, unit_count: f64) -> f64 {
    let InitializationDefaults { outer_gain, max_tanh_gain, unit_variance_input_counts: [low, high], .. } =
        INITIALIZATION;
    let unit_variance_gain = ((input_count + unit_count) / (2.0 * input_count)).sqrt().min(max_tanh_gain);
    let weight = f64::min(input_count / low, high / input_count).min(1.0);
    outer_gain + weight * (unit_variance_gain - outer_gain)
}
