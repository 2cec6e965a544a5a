//! Kronecker whitening against closed forms, and its budgets and optimizer.

use natgrad::backend::{Backend, Cpu};
use natgrad::linalg::stack::{CpuStack, StackBackend, Tiling};
use natgrad::optimizer::Outcome;
use natgrad::whitening::{
    BasisUpdate, Budget, InitialValue, Schedule, Shape, State, WhiteningOptimizer, count_state_entries, describe_state,
};
use natgrad::{Error, Matrix, in_pool};
use proptest::prelude::*;

use crate::fixtures::*;

fn multiply(a: &Matrix<f64>, b: &Matrix<f64>) -> Matrix<f64> {
    Matrix::from_fn(a.rows(), b.columns(), |row, column| (0..b.rows()).map(|k| a[(row, k)] * b[(k, column)]).sum())
}

fn transpose(x: &Matrix<f64>) -> Matrix<f64> {
    Matrix::from_fn(x.columns(), x.rows(), |row, column| x[(column, row)])
}

/// (x/(its mean eigenvalue) + damping·I)^exponent, for the entries of x within the tiles. The mean counts the padding.
fn compute_damped_power(x: &Matrix<f64>, tiling: Tiling, damping: f64, exponent: f64) -> Matrix<f64> {
    let Tiling { dim, tile_dim } = tiling;
    let tiled = Matrix::from_fn(dim, dim, |i, j| if i / tile_dim == j / tile_dim { x[(i, j)] } else { 0.0 });
    let (mut vectors, mut values) = (Matrix::zeros(dim, dim), Matrix::zeros(1, dim));
    Cpu::default().decompose_symmetric(&mut vectors, &mut values, &tiled).unwrap();
    let mean = values.as_slice().iter().sum::<f64>() / tiling.padded_dim() as f64;
    let scaled = Matrix::from_fn(dim, dim, |i, j| (values[(0, i)] / mean + damping).powf(exponent) * vectors[(i, j)]);
    multiply(&transpose(&vectors), &scaled)
}

fn create_state_tensors(tilings: [Tiling; 2]) -> [Vec<f64>; 9] {
    describe_state(tilings).map(|(_, shape, value)| {
        let dim = shape[shape.len() - 1];
        let is_one =
            |i: usize| value == InitialValue::Ones || (value == InitialValue::Identity && i / dim % dim == i % dim);
        (0..shape.iter().product()).map(|index| f64::from(is_one(index))).collect()
    })
}

proptest! {
    #![proptest_config(create_proptest_config(48))]

    /// After one gradient G, the factors are GGᵀ and GᵀG. The direction for another gradient H is then
    /// L^(−1/2)·H·R^(−1/2).
    #[test]
    fn direction_is_the_gradient_between_the_inverse_roots(
        dims in [2..24_usize, 2..24_usize],
        tile_dims in [1..12_usize, 1..12_usize],
        seed: u64,
    ) {
        const DAMPING: f64 = 0.1;
        let tilings = [0, 1].map(|side| Tiling { dim: dims[side], tile_dim: tile_dims[side].min(dims[side]) });
        let (backend, mut tensors, mut random) = (CpuStack::new(tilings), create_state_tensors(tilings), create_rng(seed));
        let mut state = State::from_array(tensors.each_mut().map(Vec::as_mut_slice));
        let [first, second] = [(); 2].map(|()| sample_uniform::<f64>(dims[0], dims[1], &mut random));

        let schedule = Schedule { damping: DAMPING, ..Schedule::new(0, 1, 1.0, 0.0) };
        state.compute_direction(&backend, first.as_slice(), &[1.0], &schedule).unwrap();
        state.update_bases(&backend, BasisUpdate { iteration_count: 600, damping: DAMPING }).unwrap();
        let frozen = Schedule { eigenvalue_weight: 0.0, moment_weight: None, ..schedule };
        let (direction, _) = state.compute_direction(&backend, second.as_slice(), &[1.0], &frozen).unwrap();
        let mut actual = vec![0.0; dims[0] * dims[1]];
        backend.subtract_rotated(&mut actual, direction, &[-1.0], state.get_bases()).unwrap();

        let left = compute_damped_power(&multiply(&first, &transpose(&first)), tilings[0], DAMPING, -0.5);
        let right = compute_damped_power(&multiply(&transpose(&first), &first), tilings[1], DAMPING, -0.5);
        assert_close(&actual, multiply(&multiply(&left, &second), &right).as_slice(), 5e-3);
    }

    #[test]
    fn plans_stay_within_both_budgets(
        dims in prop::collection::vec([1..3000_usize, 8..3000_usize], 1..6),
        forward_cost in 1e7..1e10,
    ) {
        let shapes = Vec::from_iter(dims.iter().map(|dims| Shape::from_tensor_dims(dims, false)));
        let plan = Budget { forward_cost: Some(forward_cost), ..Budget::default() }.create_plan(&shapes);
        let parameter_count: usize = shapes.iter().map(|shape| shape.count_entries()).sum();
        let entry_count: usize = plan.tilings.iter().copied().map(count_state_entries).sum();
        assert!(entry_count <= 4 * parameter_count.max(2048));
        let count_products = |tilings: &[Tiling; 2]| {
            let tile_dims: usize = tilings.iter().filter(|tiling| tiling.is_dense()).map(|tiling| tiling.tile_dim).sum();
            2.0 * (tilings[0].dim * tilings[1].dim * tile_dims) as f64
        };
        assert!(plan.tilings.iter().map(count_products).sum::<f64>() <= 2.0 * forward_cost);
    }
}

#[test]
fn tensors_become_matrices_by_their_role() {
    for (dims, expected) in [
        (&[][..], [1, 1]),
        (&[7], [1, 7]),
        (&[1, 197, 768], [197, 768]),
        (&[64, 3, 7, 7], [64, 147]),
        (&[64, 256, 1, 1], [64, 256]),
        (&[8, 512, 256], [4096, 256]),
    ] {
        assert_eq!(Shape::from_tensor_dims(dims, false).dims, expected, "{dims:?}");
    }
}

/// Minimizes ½‖A(W − W*)‖² for an A with singular values from 0.03 to 1, and returns W − W*.
fn minimize_quadratic(block_count: usize, step_count: u32) -> Vec<Matrix<f64>> {
    const ROWS: usize = 24;
    const COLUMNS: usize = 400;
    let mut random = create_rng(0);
    let (mut vectors, mut values, x) =
        (Matrix::zeros(ROWS, ROWS), Matrix::zeros(1, ROWS), sample_uniform(ROWS, ROWS, &mut random));
    Cpu::default().decompose_symmetric(&mut vectors, &mut values, &multiply(&x, &transpose(&x))).unwrap();
    let a = Matrix::from_fn(ROWS, ROWS, |i, j| 0.03_f64.powf(i as f64 / ROWS as f64) * vectors[(i, j)]);
    let hessian = multiply(&transpose(&a), &a);
    let mut weights = vec![sample_uniform(ROWS, COLUMNS, &mut random); block_count];
    let mut optimizer = WhiteningOptimizer::new(&weights).unwrap();
    for step in 0..step_count {
        let gradients = Vec::from_iter(weights.iter().map(|block| multiply(&hessian, block)));
        let learning_rate = 1.0 - f64::from(step) / f64::from(step_count);
        assert_eq!(optimizer.step(&mut weights, &gradients, learning_rate).unwrap(), Outcome::Accepted);
    }
    weights
}

/// Gradient descent would remove a sixth of the error along the flattest direction in these steps.
#[test]
fn optimizer_converges_on_an_ill_conditioned_quadratic() {
    let error = flatten_blocks(&minimize_quadratic(1, 150));
    assert!((dot(&error, &error) / error.len() as f64).sqrt() < 0.01);
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let [single, several] = [1, 3].map(|threads| in_pool(Some(threads), || Ok(minimize_quadratic(12, 6))).unwrap());
    assert!(single == several);
}

#[test]
fn invalid_inputs_change_nothing() {
    let initial = [sample_uniform::<f32>(3, 4, &mut create_rng(0))];
    let (mut weights, mut optimizer) = (initial.clone(), WhiteningOptimizer::new(&initial).unwrap());
    let not_finite = [Matrix::from_fn(3, 4, |row, _| [1.0, f32::NAN, 1.0][row])];
    assert_eq!(optimizer.step(&mut weights, &not_finite, 1.0).unwrap(), Outcome::NonFiniteBatch);
    assert!(matches!(optimizer.step(&mut weights, &[Matrix::zeros(2, 4)], 1.0), Err(Error::Data(_))));
    assert!(matches!(optimizer.step(&mut weights, &initial, -1.0), Err(Error::Setting(_))));
    assert_eq!(weights, initial);
    assert!(matches!(WhiteningOptimizer::new(&[Matrix::<f32>::zeros(0, 4)]), Err(Error::Setting(_))));
}
