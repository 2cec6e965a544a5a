//! The constants of [Kronecker whitening](crate::whitening).
//!
//! Unless a field names another source, its value is a heuristic that was tuned on the benchmarks `suite` and
//! `torch-models`, and is checked by `suite-held-out`. `docs/whitening.md` has the formulas, and defines the *noise*.

defaults! {
    /// The estimation of the Kronecker factors.
    pub FACTORS: FactorDefaults {
        /// The weight of one gradient in the factors, at the start of a run.
        average_weight: f64 = 0.08,
        /// That weight falls with the step size, to no less than this.
        min_average_weight: f64 = 0.01,
        /// What is added to each eigenvalue, as a fraction of their mean.
        damping: f64 = 1e-4,
        /// The shift of orthogonal iteration, as such a fraction. It bounds the condition number in Cholesky QR.
        orthogonal_iteration_shift: f64 = 1e-3,
        /// The orthogonal iterations after the first step. Each later basis update takes one.
        initial_iteration_count: usize = 3,
        /// The period of basis updates in steps. It is doubled if whitening nearly exhausts its FLOP budget.
        basis_update_period: u64 = 16,
        /// During warm-up, that period is about the step count divided by this.
        period_warmup_divisor: u64 = 6,
        /// The updates of the moments in one such period.
        moment_updates_per_basis_update: u64 = 4,
    }

    /// The limits on memory and arithmetic, which determine the tiles.
    pub BUDGET: BudgetDefaults {
        /// The state of a block has at most this multiple of its entries.
        memory_ratio: f64 = 3.95,
        /// A model with fewer parameters gets the memory of this many.
        min_parameter_count: usize = 2048,
        /// The largest dimension of a tile.
        max_tile_dim: usize = 1024,
        /// A factor becomes diagonal rather than being split into smaller tiles than this.
        min_tile_dim: usize = 16,
        /// The FLOP budget splits no factor into smaller tiles than this, whose products would be limited by memory.
        min_efficient_tile_dim: usize = 32,
        /// A longer side is taken to be a vocabulary, and its factor is diagonal.
        max_tiled_dim: usize = 20_000,
        /// A tensor of three or more dimensions is a convolution kernel if its last is at most this.
        max_kernel_dim: usize = 32,
        /// On a CPU, the rotations may take this multiple of the forward passes' multiply-adds.
        cpu_cost_ratio: f64 = 2.0,
        /// They may always take this many, which cost less than the Python calls of a step.
        cpu_min_cost: f64 = 1e7,
        /// Like `cpu_cost_ratio`, for an accelerator.
        accelerator_cost_ratio: f64 = 0.5,
        /// Like `cpu_min_cost`, for an accelerator.
        accelerator_min_cost: f64 = 5e10,
        /// Multiplies the ratios for a trained model.
        trained_cost_factor: f64 = 0.1,
        /// Basis updates have the short period if the rotations take at most this fraction of their budget.
        short_period_cost_fraction: f64 = 0.5,
    }

    /// The RMS of a step at a relative step size of 1, from the initial weights.
    pub WEIGHT_SCALE: WeightScaleDefaults {
        /// For a random matrix it is the RMS of the entries. The nominal RMS is this over the root of the larger
        /// dimension, which a matrix of zeros gets.
        nominal_matrix_scale: f64 = 0.5,
        /// It is at least this fraction of the nominal value.
        min_scale_fraction: f64 = 0.03,
        /// Below the nominal value, its logarithm changes by this multiple of the block's cosine in each step.
        adaptation_rate: f64 = 0.05,
        /// It is divided by √(1 + the number of updated matrices/this).
        matrix_count_scale: f64 = 12.0,
        /// For a trained matrix it is at most this over its smaller dimension.
        trained_matrix_scale: f64 = 0.9,
        /// Its value for a vector, such as a bias.
        vector_scale: f64 = 0.15,
        /// Its value for a vector in a trained model.
        trained_vector_scale: f64 = 0.002,
        /// The rows of a matrix whose correlation is measured.
        max_sampled_row_count: usize = 256,
        /// The standard deviations by which that correlation must exceed the one of random rows.
        correlation_z_score: f64 = 5.0,
        /// A matrix counts as fully trained if the mean squared cosine of its rows is larger by this further fraction.
        /// The median fraction is 1.2 in MiniLM, 3.1 in distilgpt2 and 4.6 in ResNet-18.
        trained_correlation: f64 = 0.3,
        /// The same, for a matrix in a model that is trained otherwise.
        trained_correlation_in_trained_model: f64 = 0.05,
    }

    /// The automatic step size.
    pub STEP_SIZE: StepSizeDefaults {
        /// The RMS of a step, as a fraction of the weight scale, before any correction.
        relative_step_size: f64 = 0.15,
        /// The step size rises linearly over this many steps, while the factors have seen few gradients.
        warmup_step_count: f64 = 4.0,
        /// The decay of Nesterov momentum, at the start of a run.
        momentum: f64 = 0.87,
        /// It rises as the step size falls, to no more than this.
        max_momentum: f64 = 0.96,
        /// A block's gradient is clipped at this multiple of the moving RMS of its norm.
        gradient_clipping_threshold: f64 = 3.0,
        /// A whitened momentum below this fraction of the whitened gradient's mean norm gives a shorter step.
        min_direction_fraction: f64 = 0.1,
        /// A block whose whitened gradient has a lower reciprocal kurtosis is sparse, as an embedding table is.
        /// Its step shrinks in proportion, or its few active entries would take the step of all the others.
        dense_threshold: f64 = 0.1,
        /// Means over the blocks weight each by its entry count to this power.
        block_weight_exponent: f64 = 0.75,
        /// The step size is divided by √(1 + noise/this).
        noise_scale: f64 = 0.02,
        /// The weight of one step in the moving mean of the noise.
        noise_average_weight: f64 = 0.1,
        /// The step size is also divided by √(1 + accumulated noise/this).
        accumulated_noise_scale: f64 = 25.0,
        /// Each step accumulates at least this much noise, so that a long run with large batches decays too.
        min_noise: f64 = 0.03,
        /// Multiplies the noise that is accumulated, if no scheduler decays the learning rate.
        unscheduled_noise_multiplier: f64 = 8.0,
        /// The weight of one step in the moving mean of the cosine. Both that mean and the latest cosine must pass a
        /// threshold, so the noise of a small batch changes no step size.
        cosine_average_weight: f64 = 0.12,
        /// The steps are too long if the cosine of the whitened gradient and momentum is below minus this.
        overshoot_cosine: f64 = 0.2,
        /// The logarithm of the gain then falls by this multiple of the excess.
        overshoot_rate: f64 = 0.5,
        /// The steps are too short if that cosine is above this.
        undershoot_cosine: f64 = 0.02,
        /// The logarithm of the gain then rises by this multiple of the excess.
        undershoot_rate: f64 = 0.5,
        /// It rises by at most this much in a step.
        max_log_gain_increase: f64 = 0.1,
        /// It falls by up to this much in a step whose gradients all exceed the clipping threshold.
        explosion_rate: f64 = 0.3,
        /// It returns to 0 by this fraction in each step.
        gain_reversion_rate: f64 = 0.01,
        /// The largest gain, and the reciprocal of the smallest.
        max_gain: f64 = 1e4,
    }
}
