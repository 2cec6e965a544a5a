//! Cholesky, QR and eigendecomposition on faer. Symmetric matrices are stored as in [`dense`](super::dense).

use std::cell::RefCell;
use std::mem::MaybeUninit;

use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::linalg::cholesky::llt;
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::qr::no_pivoting::factor as qr;
use faer::linalg::temp_mat_scratch;
use faer::linalg::temp_mat_zeroed;
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::mat::AsMatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, ColMut, MatMut, MatRef, Par};

use super::dense::lower_gram;
use crate::linalg::real::scale_or_zero;
use crate::linalg::threads::count_tasks;
use crate::{Matrix, Real};

/// A smaller matrix is factored faster on one thread.
const MIN_PARALLEL_SIZE: usize = 512;

/// Calls `work` with this thread's scratch memory. `work` must not spawn tasks, which could borrow it again.
fn with_scratch<R>(requirement: StackReq, work: impl FnOnce(&mut MemStack) -> R) -> R {
    thread_local! {
        static SCRATCH: RefCell<Vec<MaybeUninit<u8>>> = const { RefCell::new(Vec::new()) };
    }
    SCRATCH.with_borrow_mut(|scratch| {
        // At least 64 KiB, so that a thread rarely reallocates when it first factorizes a larger matrix.
        scratch.resize(requirement.unaligned_bytes_required().max(1 << 16), MaybeUninit::uninit());
        work(MemStack::new(scratch))
    })
}

/// Factorizes x + shift·I in place, and returns whether it is positive definite.
pub(crate) fn cholesky<T: Real>(x: &mut Matrix<T>, shift: T) -> bool {
    for index in 0..x.rows() {
        x[(index, index)] += shift;
    }
    let is_positive_definite = lower_cholesky(x.view_mut().transpose_mut());
    // faer leaves scratch values in the other triangle.
    (0..x.rows()).for_each(|row| x.row_mut(row)[..row].fill(T::ZERO));
    is_positive_definite
}

/// Blocked right-looking Cholesky factorization, whose panel solves and trailing updates run in parallel.
fn lower_cholesky<T: Real>(x: MatMut<'_, T>) -> bool {
    let size = x.nrows();
    let task_count = count_tasks(size.pow(3) / 6);
    if size < MIN_PARALLEL_SIZE || task_count == 1 {
        return with_scratch(
            llt::factor::cholesky_in_place_scratch::<T>(size, Par::Seq, Default::default()),
            |stack| llt::factor::cholesky_in_place(x, Default::default(), Par::Seq, stack, Default::default()).is_ok(),
        );
    }
    let panel = MIN_PARALLEL_SIZE / 2;
    let (mut diagonal_block, _, mut below, mut trailing) = x.split_at_mut(panel, panel);
    if !lower_cholesky(diagonal_block.rb_mut()) {
        return false;
    }
    solve_columns(diagonal_block.rb(), below.rb_mut().transpose_mut(), task_count);
    lower_gram(trailing.rb_mut(), Accum::Add, -T::ONE, below.rb().transpose(), task_count);
    lower_cholesky(trailing)
}

/// x ← lower⁻¹x, with the columns of `x` split among `task_count` tasks.
fn solve_columns<T: Real>(lower: MatRef<'_, T>, x: MatMut<'_, T>, task_count: usize) {
    if task_count <= 1 {
        return solve_lower_triangular_in_place(lower, x, Par::Seq);
    }
    let middle = x.ncols() * (task_count / 2) / task_count;
    let (left, right) = x.split_at_col_mut(middle);
    rayon::join(
        || solve_columns(lower, left, task_count / 2),
        || solve_columns(lower, right, task_count - task_count / 2),
    );
}

/// root ← R, from the QR decomposition of the stacked matrix [root_scale·root; x_scale·x], with a diagonal ≥ 0.
pub(super) fn qr_update<T: Real>(root: &mut Matrix<T>, [root_scale, x_scale]: [T; 2], x: &Matrix<T>) {
    let (size, rows) = (root.rows(), root.rows() + x.rows());
    let block_size = qr::recommended_block_size::<T>(rows, size);
    let qr_scratch = qr::qr_in_place_scratch::<T>(rows, size, block_size, Par::Seq, Default::default());
    with_scratch(
        qr_scratch.and(temp_mat_scratch::<T>(rows, size)).and(temp_mat_scratch::<T>(block_size, size)),
        |stack| {
            let (mut stacked, stack) = temp_mat_zeroed::<T, _, _>(rows, size, stack);
            let (mut reflectors, stack) = temp_mat_zeroed::<T, _, _>(block_size, size, stack);
            let mut stacked = stacked.as_mat_mut();
            for (column, entries) in stacked.rb_mut().col_iter_mut().enumerate() {
                let get_scaled = |x: &Matrix<T>, weight, row| scale_or_zero(weight, x.as_slice()[row * size + column]);
                let values = (0..size)
                    .map(|row| get_scaled(root, root_scale, row))
                    .chain((0..x.rows()).map(|row| get_scaled(x, x_scale, row)));
                entries.iter_mut().zip(values).for_each(|(entry, value)| *entry = value);
            }
            // faer skips a non-finite column, which would hide the NaN from the caller.
            if !stacked.rb().is_all_finite() {
                return root.as_mut_slice().fill(T::nan());
            }
            qr::qr_in_place(stacked.rb_mut(), reflectors.as_mat_mut(), Par::Seq, stack, Default::default());
            for row in 0..size {
                let sign = T::ONE.copysign(stacked[(row, row)]);
                for (column, entry) in root.row_mut(row).iter_mut().enumerate() {
                    *entry = if column < row { T::ZERO } else { sign * stacked[(row, column)] };
                }
            }
        },
    );
}

pub(super) fn cholesky_solve<T: Real>(x: &mut Matrix<T>, factor: &Matrix<T>) {
    llt::solve::solve_in_place(factor.view().transpose(), x.view_mut(), Par::Seq, MemStack::new(&mut []));
}

pub(super) fn solve_triangular<T: Real>(x: &mut Matrix<T>, factor: &Matrix<T>) {
    solve_upper_triangular_in_place(factor.view(), x.view_mut(), Par::Seq);
}

/// (LLᵀ)⁻¹ = L⁻ᵀL⁻¹, using the factor's memory as scratch.
pub(super) fn cholesky_inverse<T: Real>(out: &mut Matrix<T>, factor: &mut Matrix<T>) {
    use BlockStructure::{TriangularLower as Lower, TriangularUpper as Upper};
    let (mut inverse, mut lower) = (out.view_mut().transpose_mut(), factor.view_mut().transpose_mut());
    invert_lower_triangular(inverse.rb_mut(), lower.rb(), Par::Seq);
    let root = inverse.rb();
    triangular::matmul(lower.rb_mut(), Lower, Accum::Replace, root.transpose(), Upper, root, Lower, T::ONE, Par::Seq);
    inverse.copy_from_triangular_lower(lower.rb());
    inverse.copy_from_strict_triangular_upper(lower.rb().transpose());
}

/// Writes the eigenvectors of `x` as rows and its eigenvalues, and returns whether the decomposition succeeded.
pub(super) fn decompose_symmetric<T: Real>(vectors: &mut Matrix<T>, values: &mut [T], x: &Matrix<T>) -> bool {
    let (size, is_parallel) = (x.rows(), x.rows() >= MIN_PARALLEL_SIZE && rayon::current_num_threads() > 1);
    let parallelism = if is_parallel { Par::rayon(0) } else { Par::Seq };
    let requirement =
        evd::self_adjoint_evd_scratch::<T>(size, ComputeEigenvectors::Yes, parallelism, Default::default());
    let mut decompose = |stack: &mut MemStack| {
        let (values, vectors) = (ColMut::from_slice_mut(values).as_diagonal_mut(), vectors.view_mut().transpose_mut());
        evd::self_adjoint_evd(x.view().transpose(), values, Some(vectors), parallelism, stack, Default::default())
    };
    let result = if is_parallel {
        decompose(MemStack::new(&mut MemBuffer::new(requirement)))
    } else {
        with_scratch(requirement, decompose)
    };
    let rounding_error = values.iter().fold(T::ZERO, |largest, &value| largest.max(value)) * T::epsilon();
    values.iter_mut().filter(|value| **value < rounding_error).for_each(|value| *value = T::ZERO);
    result.is_ok() && values.iter().all(|value| value.is_finite())
}
