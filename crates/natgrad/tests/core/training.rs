use std::ops::ControlFlow;

use natgrad::data::Column;
use natgrad::fisher::{Kind, Structure};
use natgrad::likelihood::Family;
use natgrad::model::Activation;
use natgrad::optimizer::StepSizeRule;
use natgrad::predictor::{InputUsage, Score};
use natgrad::train::{Progress, Stop};
use natgrad::{Budget, Dataset, Table, Trainer};
use rand::RngExt;
use strum::VariantArray;

use crate::fixtures::*;
use crate::generators::*;

fn train_and_score(trainer: &Trainer, data: &Dataset) -> Score {
    let (training, test) = data.split(0.25, 0);
    trainer.train(&training).unwrap().predictor.score(&test).unwrap()
}

fn create_trainer(structure: Structure) -> Trainer {
    Trainer { structure: Some(structure), hidden: Some(vec![24]), ..Trainer::default() }
}

const DEFAULT_STRUCTURES: [Structure; 2] = [Structure::Kfac, Structure::SampleSpace];

#[test]
fn every_structure_and_kind_learns_a_curve_and_a_disc() {
    let (curve, disc) = (
        arrays_to_dataset(generate_arrays(2000, 3, sample_noisy_curve)),
        arrays_to_dataset(generate_arrays(2000, 2, label_disc)),
    );
    for (&structure, &kind) in cartesian_product(Structure::VARIANTS, Kind::VARIANTS) {
        let trainer = Trainer { fisher: Some(kind), ..create_trainer(structure) };
        let (mse, error) =
            (train_and_score(&trainer, &curve).mse.unwrap(), train_and_score(&trainer, &disc).error.unwrap());
        assert!(mse < 1.4 * NOISE_VARIANCE && error < 0.04, "{structure} {kind}: {mse} {error}");
    }
}

#[test]
fn every_structure_learns_with_every_rule() {
    let disc = arrays_to_dataset(generate_arrays(1000, 2, label_disc));
    for (&structure, &rule) in cartesian_product(Structure::VARIANTS, StepSizeRule::VARIANTS) {
        let error = train_and_score(&Trainer { rule, budget: Budget::Steps(100), ..create_trainer(structure) }, &disc)
            .error
            .unwrap();
        // Plain gradient descent at the rate 1/t hardly moves. Guessing is wrong half the time.
        // That rate suits the inverse Fisher, and whitening has only its square root.
        let max_error = match (structure, rule) {
            (Structure::Identity, StepSizeRule::Online) => 0.45,
            (Structure::Whitening, StepSizeRule::Online) => 0.2,
            _ => 0.08,
        };
        assert!(error < max_error, "{structure} {rule}: {error}");
    }
}

#[test]
fn every_structure_learns_a_variance_that_depends_on_the_inputs() {
    let compute_std = |x: &[f64]| 30.0 * x[1].exp();
    let data = arrays_to_dataset(generate_arrays(4000, 2, |x, random| {
        500.0 + 100.0 * x[0] + compute_std(x) * draw_normal(random)
    }));
    let points = [[0.5, 0.7], [-0.6, 0.0], [0.2, -0.7]];
    for &structure in Structure::VARIANTS {
        let trained =
            Trainer { likelihood: Some(Family::Heteroscedastic), ..create_trainer(structure) }.train(&data).unwrap();
        let predictions = trained.predictor.predict(&Table::from_array("x", 2, points.concat()).unwrap()).unwrap();
        for (row, point) in points.iter().enumerate() {
            let &[mean, sigma] = predictions.values(row, 0) else { panic!("expected a mean and a standard deviation") };
            let errors =
                [mean - 500.0 - 100.0 * point[0], sigma - compute_std(point)].map(|error| error / compute_std(point));
            assert!(errors[0].abs() < 0.3 && errors[1].abs() < 0.2, "{structure}: {errors:?}");
        }
    }
}

#[test]
fn a_rate_that_diverges_leaves_the_best_model() {
    let trainer = Trainer { rule: StepSizeRule::Fixed, rate: Some(30.0), ..create_trainer(Structure::Identity) };
    let (training, test) = arrays_to_dataset(generate_arrays(1000, 3, sample_noisy_curve)).split(0.25, 0);
    let mse = trainer.train(&training).unwrap().predictor.score(&test).unwrap().mse.unwrap();
    let targets = Vec::from_iter(test.rows().iter().map(|&row| test.targets().cell(row, 0)));
    let mean = targets.iter().sum::<f64>() / targets.len() as f64;
    let constant_mse = targets.iter().map(|target| (target - mean).powi(2)).sum::<f64>() / targets.len() as f64;
    assert!(mse < 1.02 * constant_mse, "{mse} against {constant_mse}");
}

#[test]
fn the_reported_loss_is_near_the_entropy_of_the_noise() {
    let loss =
        train_and_score(&Trainer::default(), &arrays_to_dataset(generate_arrays(4000, 3, sample_noisy_curve))).loss;
    let entropy = 0.5 * (std::f64::consts::TAU * std::f64::consts::E * NOISE_VARIANCE).ln();
    assert!((loss - entropy).abs() < 0.12, "{loss} against {entropy}");
}

#[test]
fn proportions_and_counts_of_any_size_are_predicted_by_their_means() {
    type Mean = fn(&[f64]) -> f64;
    let cases: [(Family, Mean); 3] = [
        (Family::Bernoulli, |x| 1.0 / (1.0 + (-2.0 * x[0] * x[1]).exp())),
        (Family::Poisson, |x| (2.0 + x[0] - x[1].powi(2)).exp()),
        (Family::Poisson, |x| (14.0 + x[0] - x[1].powi(2)).exp()),
    ];
    for (family, mean) in cases {
        let data = arrays_to_dataset(generate_arrays(3000, 2, |x, random| match family {
            Family::Poisson => random.sample(rand_distr::Poisson::new(mean(x)).unwrap()),
            _ => mean(x),
        }));
        let predictor = Trainer { likelihood: Some(family), ..Trainer::default() }.train(&data).unwrap().predictor;
        let points = [[0.5, 0.5], [-0.6, 0.1], [0.2, -0.7]];
        let predictions = predictor.predict(&Table::from_array("x", 2, points.concat()).unwrap()).unwrap();
        assert_close(&[0, 1, 2].map(|row| predictions.values(row, 0)[0]), &points.map(|point| mean(&point)), 0.06);
    }
}

#[test]
fn a_smooth_function_is_fitted_closely_in_sample_space() {
    let data = arrays_to_dataset(generate_arrays(2000, 2, |x, _| (2.0 * x[0]).sin() * x[1].exp()));
    let trainer = Trainer {
        hidden: Some(vec![16, 16]),
        activation: Activation::Tanh,
        budget: Budget::Steps(300),
        ..Trainer::default()
    };
    let mse = train_and_score(&trainer, &data).mse.unwrap();
    assert!(mse < 1e-8, "{mse}");
}

#[test]
fn auto_selects_the_structure_from_the_shapes_and_the_memory_limit() {
    let (curve, disc) = (
        arrays_to_dataset(generate_arrays(400, 3, sample_noisy_curve)),
        arrays_to_dataset(generate_arrays(400, 2, label_disc)),
    );
    let select_structure = |data, hidden, memory_limit| {
        let trainer =
            Trainer { hidden: Some(vec![hidden; 2]), memory_limit, budget: Budget::Steps(1), ..Trainer::default() };
        trainer.train(data).map(|trained| trained.plan.fisher.structure).map_err(|error| error.to_string())
    };
    assert_eq!(select_structure(&curve, 8, usize::MAX), Ok(Structure::SampleSpace));
    assert_eq!(select_structure(&curve, 8, 400_000), Ok(Structure::Kfac));
    assert_eq!(select_structure(&curve, 200, usize::MAX), Ok(Structure::Kfac));
    assert_eq!(select_structure(&disc, 8, usize::MAX), Ok(Structure::Kfac));
    assert!(
        select_structure(&curve, usize::MAX, usize::MAX).unwrap_err().contains("narrower layers or a higher limit")
    );
}

#[test]
fn the_same_seed_threads_and_steps_give_the_same_weights() {
    let data = arrays_to_dataset(generate_arrays(1500, 90, sample_noisy_curve));
    for structure in DEFAULT_STRUCTURES {
        let train_weights = |seed| {
            let trainer = Trainer {
                hidden: Some(vec![100, 60]),
                budget: Budget::Steps(15),
                threads: Some(3),
                seed,
                ..create_trainer(structure)
            };
            let trained = trainer.train(&data).unwrap();
            assert_eq!((trained.steps, trained.stop), (15, Stop::Budget));
            trained.predictor.weights().clone()
        };
        assert!(train_weights(1) == train_weights(1) && train_weights(1) != train_weights(2));
    }
}

#[test]
fn rescaling_a_column_changes_the_error_less_than_the_seed_does() {
    let (x, y) = generate_arrays(1200, 3, sample_noisy_curve);
    for structure in DEFAULT_STRUCTURES {
        let mse = |x, y, seed| {
            train_and_score(&Trainer { seed, ..create_trainer(structure) }, &arrays_to_dataset((x, y))).mse.unwrap()
        };
        let seeds = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(|seed| mse(x.clone(), y.clone(), seed));
        let mse_range = seeds.into_iter().fold(0.0, f64::max) - seeds.into_iter().fold(f64::INFINITY, f64::min);
        for (factor, offset) in [(1e6, 0.0), (1.0, 1e6), (1e-6, 0.0), (1e100, 1e103)] {
            let column = x.iter().enumerate().map(|(index, x)| if index % 3 == 1 { x * factor + offset } else { *x });
            let target = y.iter().map(|y| y * factor + offset);
            for changed in [mse(column.collect(), y.clone(), 0), mse(x.clone(), target.collect(), 0) / factor / factor]
            {
                assert!(
                    (changed - seeds[0]).abs() <= mse_range,
                    "{structure}, {factor}, {offset}: {changed} against {seeds:?}"
                );
            }
        }
    }
}

#[test]
fn constant_duplicated_missing_and_id_columns_do_not_raise_the_error() {
    const ROW_COUNT: usize = 2000;
    let (x, y) = generate_arrays(ROW_COUNT, 3, sample_noisy_curve);
    let mut columns = Vec::from(["a", "b", "c", "a again", "constant", "empty", "partly missing"].map(Column::numbers));
    columns.push(Column::text("id", (0..ROW_COUNT).map(|row| format!("row {row}"))));
    let cells = x.chunks(3).zip(0..).flat_map(|(x, row)| {
        [x[0], x[1], x[2], x[0], 7.0, f64::NAN, if row % 3 == 0 { f64::NAN } else { x[1] }, f64::from(row)]
    });
    let inputs = Table::new(columns, cells.collect::<Vec<_>>()).unwrap();
    let (training, test) = Dataset::new(inputs, Table::from_array("y", 1, y).unwrap()).unwrap().split(0.25, 0);
    for structure in DEFAULT_STRUCTURES {
        let predictor = create_trainer(structure).train(&training).unwrap().predictor;
        let unused = predictor.inputs().filter(|&(_, usage)| usage == InputUsage::Unused).map(|(name, _)| name);
        assert_eq!(unused.collect::<Vec<_>>(), ["constant", "empty", "id"]);
        assert!(predictor.score(&test).unwrap().mse.unwrap() < 1.6 * NOISE_VARIANCE);
    }
}

#[test]
fn tiny_wide_and_imbalanced_tables_train() {
    for structure in DEFAULT_STRUCTURES {
        for (row_count, width) in [(2, 1), (5, 3), (30, 200)] {
            let data = arrays_to_dataset(generate_arrays(row_count, width, |x, _| x[0]));
            let score = create_trainer(structure).train(&data).unwrap().predictor.score(&data).unwrap();
            assert!(score.loss.is_finite() && score.mse.unwrap() < 0.5, "{structure}, {row_count} rows: {score:?}");
        }
        let constant = arrays_to_dataset(generate_arrays(200, 2, |_, _| 2.5));
        assert!(train_and_score(&create_trainer(structure), &constant).mse.unwrap() < 1e-4);

        let (x, mut y) = generate_arrays(600, 2, label_disc);
        y[17] = 2.0;
        let (training, test) = arrays_to_dataset((x, y)).split(0.25, 0);
        let predictor = create_trainer(structure).train(&training).unwrap().predictor;
        assert_eq!(predictor.targets()[0].encoding.classes().unwrap(), ["0", "1", "2"]);
        assert!(predictor.score(&test).unwrap().error.unwrap() < 0.08);
    }
}

#[test]
fn a_long_budget_on_pure_noise_keeps_an_early_model() {
    let data = arrays_to_dataset(generate_arrays(600, 20, |_, random| random.sample(rand_distr::StandardNormal)));
    for budget in [Budget::Auto, Budget::Steps(500)] {
        let mse = train_and_score(&Trainer { budget, ..Trainer::default() }, &data).mse.unwrap();
        assert!(mse < 1.25, "{budget:?}: {mse}");
    }
}

#[test]
fn an_observer_can_stop_the_run_and_gets_the_best_model() {
    let (training, test) = arrays_to_dataset(generate_arrays(2000, 2, label_disc)).split(0.25, 0);
    let mut observer = |progress: &Progress| {
        assert!(progress.loss.is_finite() && progress.seconds_left > 0.0 && progress.validation_loss.is_some());
        if progress.steps == 60 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let trainer = Trainer { budget: Budget::Seconds(1e4), ..Trainer::default() };
    let trained = trainer.train_observed(&training, &mut observer).unwrap();
    assert_eq!((trained.steps, trained.stop), (60, Stop::Interrupted));
    assert!(trained.predictor.score(&test).unwrap().error.unwrap() < 0.05);
}

#[test]
fn the_likelihood_is_inferred_and_never_poisson() {
    let infer_family = |target: fn(&[f64], &mut natgrad::Random) -> f64| {
        let trainer = Trainer { budget: Budget::Steps(1), ..Trainer::default() };
        trainer.train(&arrays_to_dataset(generate_arrays(500, 3, target))).unwrap().plan.targets[0].encoding.family()
    };
    assert_eq!(infer_family(label_disc), Family::Categorical);
    assert_eq!(infer_family(sample_noisy_curve), Family::Gaussian);
    assert_eq!(
        infer_family(|x, random| random.sample(rand_distr::Poisson::new((2.0 + 2.0 * x[0]).exp()).unwrap())),
        Family::Gaussian
    );
}

/// The test error of a tanh network on normal inputs, with noise of variance 0.09.
fn compute_tanh_mse(trainer: Trainer, row_count: usize, width: usize, signal: fn(&[f64]) -> f64) -> f64 {
    let data = arrays_to_dataset(generate_normal(row_count, width, trainer.seed, |x, random| {
        signal(x) + 0.3 * draw_normal(random)
    }));
    train_and_score(&Trainer { activation: Activation::Tanh, ..trainer }, &data).mse.unwrap()
}

#[test]
fn four_inputs_that_matter_only_together_are_learned() {
    let trainer = Trainer { hidden: Some(vec![96, 96]), ..Trainer::default() };
    let mse = compute_tanh_mse(trainer, 40_000, 12, |x| (x[0] * x[1] * x[2] * x[3]).tanh() + x[4].sin() * x[5]);
    // The variance of the target is 0.71, so this is 0.17 of it. Without the product, the error is 0.26.
    assert!(mse < 0.12, "{mse}");
}

#[test]
fn a_product_among_irrelevant_inputs_is_learned() {
    for seed in 0..5 {
        let mse = compute_tanh_mse(Trainer { seed, ..Trainer::default() }, 600, 30, |x| x[0] * x[1] + x[5]);
        assert!(mse < 0.4, "seed {seed}: {mse}, and 1.09 without the product");
    }
}
