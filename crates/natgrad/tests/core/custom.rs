//! User-defined models and likelihoods.

use natgrad::backend::Cpu;
use natgrad::fisher::{Kind, Settings, Structure};
use natgrad::likelihood::{Gaussian, Information, Likelihood};
use natgrad::linalg::Block;
use natgrad::model::{Activation, Function, Model, Objective, Source};
use natgrad::objective::{EvaluationScope, LayerIo, Probe};
use natgrad::{Error, Fisher, Matrix, Random, Real};
use proptest::prelude::*;
use strum::VariantArray;

use crate::fixtures::*;

/// height·exp(−rate·x) + floor, with each derivative multiplied by its `gradient_factor`.
#[derive(Clone)]
struct ExponentialDecay {
    gradient_factor: [f64; 3],
}

impl<T: Real> Function<T> for ExponentialDecay {
    fn parameters(&self) -> Vec<String> {
        ["height", "rate", "floor"].map(String::from).into()
    }

    fn widths(&self) -> (usize, usize) {
        (1, 1)
    }

    fn forward(&self, p: &[T], x: &[T], outputs: &mut [T]) {
        outputs[0] = p[0] * (-p[1] * x[0]).exp() + p[2];
    }

    fn backward(&self, p: &[T], x: &[T], vector: &[T], gradient: &mut [T]) {
        let decay = (-p[1] * x[0]).exp();
        for (parameter_index, slope) in [decay, -x[0] * p[0] * decay, T::ONE].into_iter().enumerate() {
            gradient[parameter_index] = vector[0] * slope * T::from_f64(self.gradient_factor[parameter_index]);
        }
    }
}

/// A unit-variance Gaussian that has only its loss and its sampler, with its gradient multiplied by `gradient_factor`.
#[derive(Clone)]
struct SamplerOnlyGaussian {
    gradient_factor: f64,
}

impl<T: Real> Likelihood<T> for SamplerOnlyGaussian {
    fn outputs(&self) -> usize {
        1
    }

    fn loss(&self, outputs: &[T], targets: &[T], gradient: &mut [T]) -> f64 {
        gradient[0] = (outputs[0] - targets[0]) * T::from_f64(self.gradient_factor);
        0.5 * (outputs[0] - targets[0]).as_f64().powi(2)
    }

    fn sample(&self, outputs: &[T], random: &mut Random, targets: &mut [T]) {
        Gaussian::new(1, 1.0).sample(outputs, random, targets);
    }
}

/// Runs the derivative check, with the derivatives of the model and of the likelihood multiplied by the factors.
fn run_check<T: Real>(model_factors: [f64; 3], likelihood_factor: f64, input_scale: f64) -> Result<(), String> {
    let x = Matrix::from_fn(40, 1, |row, _| T::from_f64(row as f64 / 20.0 * input_scale));
    let initial = [2.5, 0.7 / input_scale, 0.0].map(T::from_f64);
    let model = ExponentialDecay { gradient_factor: model_factors };
    let likelihood = SamplerOnlyGaussian { gradient_factor: likelihood_factor };
    let objective =
        Objective::of_function(model, &initial, likelihood, (x, sample_uniform(40, 1, &mut create_rng(0)))).unwrap();
    objective.check_derivatives().map_err(|error| error.to_string())
}

#[test]
fn derivative_check_names_a_wrong_derivative_at_any_input_scale() {
    for input_scale in [1e-5, 1.0, 1e5] {
        assert_eq!(run_check::<f64>([1.0; 3], 1.0, input_scale), Ok(()));
        assert_eq!(run_check::<f32>([1.0; 3], 1.0, input_scale), Ok(()));
        for (wrong_index, name) in ["\"height\"", "\"rate\"", "\"floor\""].into_iter().enumerate() {
            let create_factors = |factor| std::array::from_fn(|index| if index == wrong_index { factor } else { 1.0 });
            for factor in [1.001, -1.0, 0.0, f64::NAN] {
                assert!(run_check::<f64>(create_factors(factor), 1.0, input_scale).unwrap_err().contains(name));
            }
            assert!(run_check::<f32>(create_factors(1.3), 1.0, input_scale).unwrap_err().contains(name));
        }
        let message = run_check::<f64>([1.0; 3], 1.001, input_scale).unwrap_err();
        assert!(message.contains("likelihood's gradient for output 0"), "{message}");
    }
}

proptest! {
    #![proptest_config(create_proptest_config(40))]

    #[test]
    fn derivative_check_accepts_the_built_in_mlp(family in 0..FAMILY_COUNT, is_smooth: bool, seed: u64) {
        let activation = if is_smooth { Activation::Tanh } else { Activation::Relu };
        Problem::<f64>::new(family, &[3, 5, 4, 3], activation, 30, seed).create_objective().check_derivatives().unwrap();
        Problem::<f32>::new(family, &[3, 5, 4, 3], activation, 30, seed).create_objective().check_derivatives().unwrap();
    }
}

#[test]
fn likelihood_without_closed_forms_uses_monte_carlo_estimates() {
    const ROW_COUNT: usize = 40_000;
    let data =
        (sample_uniform::<f64>(ROW_COUNT, 1, &mut create_rng(0)), sample_uniform(ROW_COUNT, 1, &mut create_rng(1)));
    let (decay, initial, data) = (ExponentialDecay { gradient_factor: [1.0; 3] }, [1.0, 0.5, 0.0], (&data.0, &data.1));
    let mut sampler_only =
        Objective::of_function(decay.clone(), &initial, SamplerOnlyGaussian { gradient_factor: 1.0 }, data).unwrap();
    let mut closed_form = Objective::of_function(decay, &initial, Gaussian::new(1, 1.0), data).unwrap();
    let direction = [Matrix::from_rows(&[[0.3, -0.2, 0.1]])];
    sampler_only.load_all();
    closed_form.load_all();
    let [estimated, exact] = [&mut sampler_only as &mut dyn Probe<Cpu<f64>>, &mut closed_form].map(|probe| {
        let kl = probe.try_step(1.0, 1.0, &direction, EvaluationScope::FullBatch).unwrap().kl;
        [kl, probe.compute_curvature(&direction, EvaluationScope::FullBatch).unwrap()]
    });
    assert_close(&estimated, &exact, 0.03);
    let exact = accumulate_fisher(&mut closed_form, Structure::Dense, Kind::Exact).to_dense().unwrap();
    assert_close(
        accumulate_fisher(&mut sampler_only, Structure::Dense, Kind::Sampled).to_dense().unwrap().as_slice(),
        exact.as_slice(),
        0.03,
    );

    let mut exact_fisher =
        Fisher::new(Cpu::default(), sampler_only.blocks(), Settings::new(Structure::Dense, Kind::Exact)).unwrap();
    assert!(exact_fisher.accumulate(sampler_only.batches(9)).unwrap_err().to_string().contains("use the sampled kind"));
}

#[test]
fn default_information_product_uses_the_root() {
    struct Root;
    impl Information<f64> for Root {
        fn rank(&self) -> usize {
            2
        }

        fn write_root_column(&self, _: &[f64], column: usize, root: &mut [f64]) {
            root.copy_from_slice(&[[1.0, 2.0], [0.0, 3.0]][column]);
        }
    }
    let mut v = [1.0, -1.0];
    Root.multiply(&[], &mut v);
    assert_eq!(v, [-1.0, -11.0]);
}

#[test]
fn shape_mismatch_errors_name_the_shapes() {
    let get_error_message = |initial: &[f64], rows, variables| {
        let data = (Matrix::zeros(5, 2), Matrix::zeros(rows, 1));
        Objective::of_function(Linear(2), initial, Gaussian::new(variables, 1.0), data).err().unwrap().to_string()
    };
    assert!(get_error_message(&[0.0], 5, 1).contains("shaped [(1, 2)]"));
    assert!(get_error_message(&[0.0; 2], 4, 1).contains("the inputs have 5 rows, and the targets 4"));
    assert!(get_error_message(&[0.0; 2], 5, 2).contains("the model has 1 outputs, and the likelihood takes 2"));
}

/// One weight, applied twice in sequence to the input 1.
#[derive(Clone, Default)]
struct SharedWeightModel {
    has_layer_io: bool,
    layer_io: [[Matrix<f64>; 2]; 2],
    outputs: Matrix<f64>,
}

impl Model<f64> for SharedWeightModel {
    fn blocks(&self) -> Vec<Block> {
        vec![Block { rows: 1, columns: 1, bias: false }]
    }

    fn widths(&self) -> (usize, usize) {
        (0, 1)
    }

    fn forward(&mut self, parameters: &[Matrix<f64>], _: &dyn Source<f64>, rows: &[usize]) {
        self.outputs = Matrix::from_fn(rows.len(), 1, |_, _| parameters[0][(0, 0)].powi(2));
    }

    fn outputs(&self) -> &Matrix<f64> {
        &self.outputs
    }

    fn backward(
        &mut self,
        parameters: &[Matrix<f64>],
        output_gradients: &Matrix<f64>,
        gradient: Option<&mut [Matrix<f64>]>,
    ) {
        let (weight, rows) = (parameters[0][(0, 0)], output_gradients.rows());
        self.layer_io = [[1.0, weight], [weight, 1.0]].map(|[input, factor]| {
            [
                Matrix::from_fn(rows, 1, |_, _| input),
                Matrix::from_fn(rows, 1, |row, _| factor * output_gradients[(row, 0)]),
            ]
        });
        if let Some(gradient) = gradient {
            gradient[0][(0, 0)] = 2.0 * weight * output_gradients.as_slice().iter().sum::<f64>();
        }
    }

    fn jacobian_product(&mut self, parameters: &[Matrix<f64>], direction: &[Matrix<f64>], out: &mut Matrix<f64>) {
        out.as_mut_slice().fill(2.0 * parameters[0][(0, 0)] * direction[0][(0, 0)]);
    }

    fn get_layer_io(&self, _: usize, index: usize) -> Option<LayerIo<'_, Matrix<f64>>> {
        let [activations, output_gradients] = self.layer_io.get(index).filter(|_| self.has_layer_io)?;
        Some(LayerIo { activations, output_gradients, position_count: 1 })
    }
}

#[test]
fn shared_weight_gives_the_fisher_or_an_unsupported_error() {
    for (&structure, &has_layer_io) in cartesian_product(Structure::VARIANTS, &[true, false]) {
        let (model, weight) =
            (SharedWeightModel { has_layer_io, ..SharedWeightModel::default() }, vec![Matrix::from_rows(&[[2.0]])]);
        let data = (Matrix::zeros(3, 0), Matrix::zeros(3, 1));
        let mut objective = Objective::new(model, weight.clone(), Gaussian::new(1, 1.0), data).unwrap();
        let mut fisher =
            Fisher::new(Cpu::default(), objective.blocks(), Settings::new(structure, Kind::Exact)).unwrap();
        let solved = fisher.accumulate(objective.batches(2)).and_then(|()| fisher.solve(&weight, 0.0));
        let expected = match structure {
            Structure::Identity => 1.0,
            Structure::MatrixFree => 16.0,
            _ if !has_layer_io || structure == Structure::SampleSpace => {
                assert!(matches!(solved, Err(Error::Unsupported(_))), "{structure}");
                continue;
            }
            Structure::Kfac | Structure::Whitening => 12.5,
            _ => 16.0,
        };
        assert_close(&flatten_blocks(&solved.unwrap()), &[2.0 / expected], 1e-12);
    }
}
