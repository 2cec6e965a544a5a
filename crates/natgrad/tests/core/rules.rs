//! Each step-size rule against closed forms, and on invalid input.

use natgrad::backend::Cpu;
use natgrad::fisher::{Kind, Settings, Structure};
use natgrad::likelihood::{Bernoulli, Gaussian, Likelihood, Poisson};
use natgrad::linalg::Block;
use natgrad::model::{Activation, Objective, Rowwise};
use natgrad::objective::Probe;
use natgrad::optimizer::{Momentum, Outcome, Renewal, StepSizeRule};
use natgrad::{Matrix, Optimizer, Real, Rule};
use proptest::prelude::*;
use strum::VariantArray;

use crate::fixtures::*;

fn create_optimizer<T: Real>(blocks: &[Block], structure: Structure, rule: Rule) -> Optimizer<Cpu<T>> {
    Optimizer::new(Cpu::default(), blocks, Settings::new(structure, Kind::Exact), rule).unwrap()
}

fn list_rules() -> [Rule; 5] {
    let online = Rule { kl_limit: 0.03, ..Rule::online(2.0, 0.1) };
    [Rule::auto(), Rule::fixed(0.2, 0.1), Rule::levenberg_marquardt(0.1), Rule::trust_region(0.01, 0.1), online]
}

/// The model θ·x, with all rows loaded.
fn create_linear_objective<T: Real, L: Likelihood<T>>(
    initial: &[T],
    likelihood: L,
    data: (Matrix<T>, Matrix<T>),
) -> Objective<'static, T, Rowwise<T, Linear>, L> {
    let mut objective = Objective::of_function(Linear(initial.len()), initial, likelihood, data).unwrap();
    objective.load_all();
    objective
}

/// One parameter at 0, with F = 4 and the given `gradient`.
fn create_quadratic_objective<T: Real>(gradient: f64) -> Objective<'static, T, Rowwise<T, Linear>, Gaussian> {
    let data = [2.0, -gradient / 2.0].map(|value| Matrix::from_rows(&[[T::from_f64(value)]]));
    create_linear_objective(&[T::ZERO], Gaussian::new(1, 1.0), data.into())
}

#[test]
fn steps_on_a_quadratic_match_closed_forms() {
    let clipped = Rule { kl_limit: 0.005, ..Rule::fixed(1.0, 0.0) };
    for (rule, natural_step, gradient_step) in [
        (Rule::fixed(1.0, 0.0), 2.0, 8.0),
        (Rule::fixed(0.1, 1.0), 0.16, 0.4),
        (clipped, 0.05, 0.05),
        (Rule { step_size_rule: StepSizeRule::Auto, ..clipped }, 0.05, 0.05),
        (Rule { rate: 0.999, ..Rule::trust_region(0.02, 0.0) }, 0.0999, 0.0999),
        (Rule::online(4.0, 0.0), 0.5, 2.0),
        (Rule::levenberg_marquardt(4.0), 1.0, 1.6),
    ] {
        for &structure in Structure::VARIANTS.iter().filter(|&&structure| structure != Structure::Whitening) {
            let mut objective = create_quadratic_objective::<f64>(8.0);
            create_optimizer(objective.blocks(), structure, rule).step(&mut objective).unwrap();
            // Without damping, sample space divides rounding errors by its minimum damping.
            let tolerance = if structure == Structure::SampleSpace && rule.damping == 0.0 { 0.02 } else { 1e-12 };
            let expected = match structure {
                Structure::Identity => gradient_step,
                // It splits the damping between its factors, which makes (√F + √λ)² of F + λ.
                Structure::Kfac => natural_step * (4.0 + rule.damping) / (2.0 + rule.damping.sqrt()).powi(2),
                _ => natural_step,
            };
            assert_close(&flatten_blocks(objective.parameters()), &[-expected], tolerance);
        }
    }
}

#[test]
fn momentum_matches_its_recurrence() {
    let (learning_rate, damping, decay) = (0.3, 1.0, 0.5);
    for momentum in [Momentum::Nesterov(decay), Momentum::Spring(decay)] {
        let mut objective = create_quadratic_objective::<f64>(8.0);
        let rule = Rule { momentum, ..Rule::fixed(learning_rate, damping) };
        let mut optimizer = create_optimizer(objective.blocks(), Structure::Dense, rule);
        let (mut expected, mut velocity) = (0.0, 0.0);
        for _ in 0..5 {
            let gradient = 8.0 + 4.0 * expected;
            if momentum == Momentum::Spring(decay) {
                velocity = learning_rate * (gradient + damping * decay * velocity) / (4.0 + damping);
                expected -= velocity;
            } else {
                let update = learning_rate * gradient / (4.0 + damping);
                velocity = decay * velocity + update;
                expected -= update + decay * velocity;
            }
            optimizer.step(&mut objective).unwrap();
            objective.load_all();
            assert_close(&flatten_blocks(objective.parameters()), &[expected], 1e-12);
        }
    }
}

#[test]
fn update_clipping_bounds_the_update_before_the_learning_rate() {
    for momentum in [Momentum::None, Momentum::Nesterov(0.5), Momentum::Spring(0.5)] {
        let mut objective = create_quadratic_objective::<f64>(8.0);
        let rule = Rule { rate: 0.5, kl_limit: 2.0, most_change: 0.1, momentum, ..Rule::auto() };
        create_optimizer(objective.blocks(), Structure::Dense, rule).step(&mut objective).unwrap();
        // The parameter is 0, so its norm is floored at 1.
        assert_close(&flatten_blocks(objective.parameters()), &[-0.05], 1e-12);
    }
}

#[test]
fn online_rule_computes_the_running_mean() {
    let targets = sample_uniform::<f64>(50, 1, &mut create_rng(0));
    let mut objective =
        create_linear_objective(&[9.0], Gaussian::new(1, 0.3), (Matrix::from_fn(50, 1, |_, _| 1.0), targets.clone()));
    let mut optimizer = create_optimizer(objective.blocks(), Structure::Dense, Rule::online(1.0, 0.0));
    for row in 0..50 {
        objective.load(&[row]).unwrap();
        optimizer.step(&mut objective).unwrap();
        let mean = targets.as_slice()[..=row].iter().sum::<f64>() / (row + 1) as f64;
        assert_close(&flatten_blocks(objective.parameters()), &[mean], 1e-10);
    }
}

#[test]
fn the_line_search_halves_a_step_whose_true_kl_is_too_large() {
    let (one, initial) = (Matrix::from_rows(&[[1.0]]), (0.01_f64 / 0.99).ln());
    let mut objective = create_linear_objective(&[initial], Bernoulli::new(1), (one.clone(), one));
    let step = create_optimizer(objective.blocks(), Structure::Dense, Rule::trust_region(0.01, 0.0))
        .step(&mut objective)
        .unwrap();
    assert_eq!((step.outcome, step.trial_count), (Outcome::Accepted, 2));
    assert_close(&[objective.parameters()[0][(0, 0)] - initial], &[1.42134 / 2.0], 1e-5);
    assert_close(&[step.kl], &[0.00319], 2e-3);
}

#[test]
fn strict_limit_bounds_the_true_kl() {
    let [non_strict, strict] = [false, true].map(|strict_limit| {
        let one = Matrix::from_rows(&[[1.0]]);
        let mut objective = create_linear_objective(&[(0.01_f64 / 0.99).ln()], Bernoulli::new(1), (one.clone(), one));
        let rule = Rule { kl_limit: 0.01, strict_limit, ..Rule::fixed(1.0, 0.0) };
        create_optimizer(objective.blocks(), Structure::Dense, rule).step(&mut objective).unwrap()
    });
    assert_close(&[non_strict.kl], &[0.01673], 1e-3);
    assert!(strict.outcome == Outcome::Accepted && (0.005..=0.01).contains(&strict.kl), "{strict:?}");
}

#[test]
fn levenberg_marquardt_increases_the_damping_until_the_loss_decreases() {
    let data = (Matrix::from_rows(&[[1.0]]), Matrix::from_rows(&[[0.5]]));
    let mut objective = create_linear_objective(&[6.0_f64], Bernoulli::new(1), data);
    let mut optimizer = create_optimizer(objective.blocks(), Structure::Dense, Rule::levenberg_marquardt(1e-6));
    let first = optimizer.step(&mut objective).unwrap();
    assert!(first.outcome == Outcome::Accepted && first.trial_count > 1 && first.damping > 0.03, "{first:?}");
    for _ in 0..25 {
        objective.load_all();
        optimizer.step(&mut objective).unwrap();
    }
    assert!(objective.parameters()[0][(0, 0)].abs() < 1e-12 && optimizer.damping() < 1e-3);
}

proptest! {
    #![proptest_config(create_proptest_config(12))]

    #[test]
    fn searches_never_increase_the_loss_or_exceed_the_kl_limit(family in 0..FAMILY_COUNT, limit in 1e-3..3.0, seed: u64) {
        let problem = Problem::<f64>::new(family, &[4, 6, 3], Activation::Tanh, 80, seed);
        let (likelihood, searches) = (create_likelihood(family), [Rule::trust_region(limit, 1e-4), Rule::levenberg_marquardt(1e-4)]);
        for (&structure, &rule) in cartesian_product(Structure::VARIANTS, &searches) {
            let mut objective = problem.create_objective();
            let mut optimizer = create_optimizer(objective.blocks(), structure, rule);
            for _ in 0..3 {
                let old = problem.compute_outputs(objective.parameters());
                let step = optimizer.step(&mut objective).unwrap();
                objective.load_all();
                let new = problem.compute_outputs(objective.parameters());
                let kl = (0..80).map(|row| likelihood.kl(old.row(row), new.row(row)).unwrap()).sum::<f64>() / 80.0;
                assert!(objective.loss() < step.loss && kl <= rule.kl_limit, "{structure}: {step:?}");
                assert_close(&[step.kl], &[kl], 1e-9);
            }
        }
    }
}

#[test]
fn a_zero_gradient_or_a_zero_fisher_gives_a_zero_step() {
    for (&structure, &rule) in cartesian_product(Structure::VARIANTS, &list_rules()) {
        let zero_fisher = create_linear_objective(
            &[0.0_f32],
            Gaussian::new(1, 1.0),
            (Matrix::zeros(1, 1), Matrix::from_rows(&[[3.0]])),
        );
        for (mut objective, damping) in
            [(create_quadratic_objective(0.0), 0.0), (zero_fisher, 0.0), (create_quadratic_objective(0.0), 0.1)]
        {
            let mut optimizer = create_optimizer(objective.blocks(), structure, Rule { damping, ..rule });
            for step_index in 0..100 {
                let outcome = optimizer.step(&mut objective).unwrap().outcome;
                assert!(
                    outcome == Outcome::Accepted || (outcome == Outcome::Singular && damping == 0.0),
                    "{structure} {rule:?} {step_index}: {outcome:?}"
                );
                assert!(flatten_blocks(objective.parameters()) == [0.0] && optimizer.damping().is_finite());
                objective.load_all();
            }
        }
    }
}

#[test]
fn non_finite_batch_does_not_change_the_state() {
    let mut problem = Problem::<f32>::new(0, &[4, 7, 3], Activation::Relu, 41, 0);
    problem.inputs[(39, 0)] = f32::NAN;
    problem.targets[(40, 0)] = f32::NAN;
    for (&structure, &rule) in cartesian_product(Structure::VARIANTS, &list_rules()) {
        let [clean, interleaved] = [&[][..], &[39, 40]].map(|nan_rows| {
            let mut objective = problem.create_objective();
            let mut optimizer =
                create_optimizer(objective.blocks(), structure, Rule { momentum: Momentum::None, ..rule });
            for rows in problem.rows[..36].chunks(6) {
                for &nan_row in nan_rows {
                    objective.load(&[0, nan_row, 1]).unwrap();
                    assert_eq!(optimizer.step(&mut objective).unwrap().outcome, Outcome::NonFiniteBatch);
                }
                objective.load(rows).unwrap();
                optimizer.step(&mut objective).unwrap();
            }
            objective.parameters().to_vec()
        });
        assert!(clean == interleaved && clean != problem.parameters, "{structure} {rule:?}");
    }
}

#[test]
fn adaptive_damping_converges_with_identical_columns() {
    let x = sample_uniform::<f64>(20, 1, &mut create_rng(0));
    for &structure in Structure::VARIANTS {
        let data = (Matrix::from_fn(20, 2, |row, _| x[(row, 0)]), Matrix::from_fn(20, 1, |row, _| 0.7 * x[(row, 0)]));
        let mut objective = create_linear_objective(&[0.1, -2.0], Gaussian::new(1, 1.0), data);
        let mut optimizer = create_optimizer(objective.blocks(), structure, Rule::levenberg_marquardt(0.01));
        for step in 0..2000 {
            optimizer.step(&mut objective).unwrap();
            objective.load_all();
            let weights = flatten_blocks(objective.parameters());
            // The loss is proportional to the square of this error, plus a constant.
            let error = (weights[0] + weights[1] - 0.7).abs();
            assert!(step < 100 || (error < 1e-6 && weights[0].abs() < 10.0), "{structure}, step {step}: {weights:?}");
        }
        assert!(optimizer.damping().is_finite());
    }
}

#[test]
fn automatic_rule_converges_on_sorted_rows() {
    let groups = Matrix::from_fn(1000, 2, |row, group| f64::from(row / 500 == group));
    let counts = Matrix::from_fn(1000, 1, |row, _| [1.0, 100.0][row / 500]);
    let mut objective = create_linear_objective(&[0.0; 2], Poisson::new(1), (groups, counts));
    let mut optimizer = create_optimizer(objective.blocks(), Structure::Dense, Rule::auto());
    for _ in 0..300 {
        objective.load(&Vec::from_iter(0..1000)).unwrap();
        optimizer.step(&mut objective).unwrap();
    }
    assert_close(&flatten_blocks(objective.parameters()), &[0.0, 100_f64.ln()], 1e-3);
}

#[test]
fn non_finite_gradient_does_not_change_the_damping() {
    for (&structure, &rule) in cartesian_product(Structure::VARIANTS, &list_rules()) {
        let data = [1e30_f32, 1e15].map(|value| Matrix::from_rows(&[[value]]));
        let mut objective = create_linear_objective(&[0.0], Gaussian::new(1, 1.0), data.into());
        let mut optimizer = create_optimizer(objective.blocks(), structure, rule);
        assert!(objective.loss().is_finite());
        assert_eq!(
            (optimizer.step(&mut objective).unwrap().outcome, optimizer.damping()),
            (Outcome::NonFiniteBatch, rule.damping)
        );
    }
}

#[test]
fn changing_the_rule_resets_the_backoff_factor() {
    let data = (Matrix::from_rows(&[[1.0]]), Matrix::from_rows(&[[0.5]]));
    let mut objective = create_linear_objective(&[10.0_f64], Bernoulli::new(1), data);
    let mut optimizer = create_optimizer(objective.blocks(), Structure::Identity, Rule { rate: 100.0, ..Rule::auto() });
    assert_eq!(optimizer.step(&mut objective).unwrap().outcome, Outcome::Rejected);
    optimizer.rule = Rule::fixed(1.0, 0.0);
    optimizer.step(&mut objective).unwrap();
    assert_close(&flatten_blocks(objective.parameters()), &[10.5 - 1.0 / (1.0 + (-10_f64).exp())], 1e-12);
}

#[test]
fn invalid_configs_and_missing_batches_are_errors() {
    let mut objective = create_quadratic_objective::<f64>(8.0);
    let mut optimizer = create_optimizer(objective.blocks(), Structure::Dense, Rule::auto());
    for (rule, expected) in [
        (Rule::fixed(f64::NAN, 0.0), "rate must be finite and >= 0, got NaN"),
        (Rule::trust_region(f64::INFINITY, 0.0), "finite KL limit"),
        (Rule::online(0.0, 0.0), "step_offset is 0"),
        (Rule { step_size_rule: StepSizeRule::TrustRegion, ..Rule::auto() }, "takes no momentum"),
        (Rule { weight_decay: 0.1, ..Rule::levenberg_marquardt(0.0) }, "weight_decay is 0.1"),
        (Rule { leeway: 0.5, ..Rule::auto() }, "leeway is 0.5"),
        (Rule { most_change: f64::NAN, ..Rule::auto() }, "most_change is NaN"),
        (Rule { renewal: Renewal::Periodic { measure: 1, observe: 0, factor: 1 }, ..Rule::auto() }, "observe: 0"),
    ] {
        optimizer.rule = rule;
        assert!(optimizer.step(&mut objective).unwrap_err().to_string().contains(expected));
    }
    optimizer.rule = Rule::auto();
    optimizer.step(&mut objective).unwrap();
    assert!(optimizer.step(&mut objective).unwrap_err().to_string().contains("load a batch before each step"));
}
