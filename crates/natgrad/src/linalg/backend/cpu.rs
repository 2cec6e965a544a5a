//! The [`Backend`] for matrices in host memory.

use std::marker::PhantomData;
use std::ops::Range;

use faer::Accum;
use rayon::prelude::*;

use super::{Backend, Map, decompose, dense};
use crate::linalg::real::{scale_or_zero, sum_pairs, vectorized};
use crate::linalg::threads::{STREAMING_COST, count_tasks, for_each_row_chunk, in_pool, sum_over_range};
use crate::{Matrix, Real, Result};

/// The backend for [`Matrix`]: faer and SIMD kernels, on the threads of the current rayon pool.
/// It panics if the shapes of an operation's arguments disagree.
#[derive(Clone, Copy, Debug)]
pub struct Cpu<T>(PhantomData<T>);

impl<T> Default for Cpu<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

/// Flushes a negligible value to zero before it can decay to a subnormal number, on which arithmetic is slow.
#[inline(always)]
pub(crate) fn flush_to_zero<T: Real>(value: T) -> T {
    if value.abs() < T::min_positive_value() / T::epsilon() { T::ZERO } else { value }
}

fn iter_diagonal<T: Real>(x: &Matrix<T>) -> impl Iterator<Item = T> {
    x.as_slice().iter().copied().step_by(if x.rows() == x.columns() { x.columns() + 1 } else { 1 })
}

/// out ← entry(out, x).
pub(crate) fn update_entries<T: Real>(out: &mut Matrix<T>, x: &Matrix<T>, entry: impl Fn(T, T) -> T + Sync + Copy) {
    assert_eq!((out.rows(), out.columns()), (x.rows(), x.columns()), "`out` and `x` differ in shape");
    for_each_row_chunk(out, x.columns() * STREAMING_COST, |first_row, out| {
        let entries = out.iter_mut().zip(&x.as_slice()[first_row * x.columns()..]);
        vectorized!(entries.for_each(move |(out, &x)| *out = flush_to_zero(entry(*out, x))))
    });
}

/// out ← entry(a, b).
pub(crate) fn combine_entries<T: Real>(
    out: &mut Matrix<T>,
    a: &Matrix<T>,
    b: &Matrix<T>,
    entry: impl Fn(T, T) -> T + Sync + Copy,
) {
    for_each_row_chunk(out, a.columns() * STREAMING_COST, |first_row, out| {
        let [a, b] = [a, b].map(|x| &x.as_slice()[first_row * x.columns()..]);
        let entries = out.iter_mut().zip(a.iter().zip(b));
        vectorized!(entries.for_each(move |(out, (&a, &b))| *out = flush_to_zero(entry(a, b))))
    });
}

impl<T: Real> Backend for Cpu<T> {
    type Matrix = Matrix<T>;
    type Scalar = f64;

    fn epsilon(&self) -> f64 {
        T::epsilon().as_f64()
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<T>> {
        Ok(Matrix::zeros(rows, columns))
    }

    fn shape(&self, matrix: &Matrix<T>) -> (usize, usize) {
        (matrix.rows(), matrix.columns())
    }

    fn reshape(&self, matrix: &mut Matrix<T>, rows: usize, columns: usize) -> Result<()> {
        matrix.reshape(rows, columns);
        Ok(())
    }

    fn upload(&self, x: &Matrix<f64>) -> Result<Matrix<T>> {
        Ok(x.cast())
    }

    fn download(&self, x: &Matrix<T>) -> Result<Matrix<f64>> {
        Ok(x.cast())
    }

    fn fill(&self, out: &mut Matrix<T>, value: f64) -> Result<()> {
        out.as_mut_slice().fill(T::from_f64(value));
        Ok(())
    }

    fn copy(&self, out: &mut Matrix<T>, offset: usize, x: &Matrix<T>, entries: Range<usize>) -> Result<()> {
        out.as_mut_slice()[offset..][..entries.len()].copy_from_slice(&x.as_slice()[entries]);
        Ok(())
    }

    fn axpby(&self, out: &mut Matrix<T>, beta: f64, alpha: f64, x: &Matrix<T>) -> Result<()> {
        let (beta, alpha) = (T::from_f64(beta), T::from_f64(alpha));
        // With beta = 0, `out` is not read, which avoids one page fault per page of newly allocated memory.
        if beta == T::ZERO {
            update_entries(out, x, move |_, x| scale_or_zero(alpha, x));
        } else {
            update_entries(out, x, move |out, x| beta * out + scale_or_zero(alpha, x));
        }
        Ok(())
    }

    fn scale(&self, x: &mut Matrix<T>, factor: f64) -> Result<()> {
        let (factor, cost) = (T::from_f64(factor), x.columns() * STREAMING_COST);
        if factor != T::ONE {
            for_each_row_chunk(x, cost, |_, entries| {
                vectorized!(entries.iter_mut().for_each(move |x| *x = scale_or_zero(factor, *x)))
            });
        }
        Ok(())
    }

    fn entrywise_product(&self, out: &mut Matrix<T>, beta: f64, a: &Matrix<T>, b: &Matrix<T>) -> Result<()> {
        let is_broadcastable = [1, a.rows()].contains(&b.rows()) && [1, a.columns()].contains(&b.columns());
        assert!(
            is_broadcastable && self.shape(out) == self.shape(a),
            "`out` must have the shape of `a`, and `b` must broadcast to it"
        );
        let beta = T::from_f64(beta);
        for_each_row_chunk(out, a.columns() * STREAMING_COST, |first_row, out| {
            vectorized!(for (row, out) in (first_row..).zip(out.chunks_exact_mut(a.columns())) {
                let entries = out.iter_mut().zip(a.row(row));
                match b.row(row.min(b.rows() - 1)) {
                    &[b] => entries.for_each(move |(out, &a)| *out = scale_or_zero(beta, *out) + a * b),
                    b => entries.zip(b).for_each(move |((out, &a), &b)| *out = scale_or_zero(beta, *out) + a * b),
                }
            })
        });
        Ok(())
    }

    fn map(&self, out: &mut Matrix<T>, function: Map, x: &Matrix<T>, shift: &f64) -> Result<()> {
        let shift = T::from_f64(*shift);
        match function {
            Map::Reciprocal => update_entries(out, x, move |_, x| T::ONE / (x + shift)),
            Map::Square => update_entries(out, x, move |_, x| (x + shift) * (x + shift)),
            Map::Root => update_entries(out, x, move |_, x| (x + shift).sqrt()),
            Map::Logarithm => update_entries(out, x, move |_, x| (x + shift).ln()),
        }
        Ok(())
    }

    fn sum(&self, x: &Matrix<T>) -> Result<f64> {
        Ok(vectorized!(x.as_slice().iter().fold(0.0, |sum: f64, entry| sum.algebraic_add(entry.as_f64()))))
    }

    fn min(&self, x: &Matrix<T>) -> Result<f64> {
        Ok(vectorized!(x.as_slice().iter().fold(T::infinity(), |minimum, &entry| minimum.min(entry))).as_f64())
    }

    fn dot(&self, a: &Matrix<T>, b: &Matrix<T>) -> Result<f64> {
        assert_eq!(self.shape(a), self.shape(b), "`a` and `b` differ in shape");
        let (a, b) = (a.as_slice(), b.as_slice());
        Ok(sum_over_range(a.len(), STREAMING_COST, |range| {
            vectorized!(sum_pairs(&a[range.clone()], &b[range], T::unordered_mul).as_f64())
        }))
    }

    fn row_dots(&self, out: &mut Matrix<T>, beta: f64, a: &Matrix<T>, b: &Matrix<T>) -> Result<()> {
        assert_eq!(self.shape(a), self.shape(b), "`a` and `b` differ in shape");
        for_each_row_chunk(out, a.columns() * STREAMING_COST, |first_row, out| {
            vectorized!(for (row, out) in (first_row..).zip(out) {
                *out = scale_or_zero(T::from_f64(beta), *out) + sum_pairs(a.row(row), b.row(row), T::unordered_mul);
            })
        });
        Ok(())
    }

    fn trace(&self, x: &Matrix<T>) -> Result<f64> {
        Ok(iter_diagonal(x).map(T::as_f64).sum())
    }

    fn diagonal(&self, out: &mut Matrix<T>, x: &Matrix<T>) -> Result<()> {
        out.as_mut_slice().iter_mut().zip(iter_diagonal(x)).for_each(|(out, entry)| *out = entry);
        Ok(())
    }

    fn symmetrize(&self, x: &mut Matrix<T>) -> Result<()> {
        dense::symmetrize(x.view_mut());
        Ok(())
    }

    fn product(&self, out: &mut Matrix<T>, a: &Matrix<T>, b: &Matrix<T>) -> Result<()> {
        dense::matmul_parallel(out, a.view(), b.view());
        Ok(())
    }

    fn transposed_product(&self, out: &mut Matrix<T>, a: &Matrix<T>, b: &Matrix<T>) -> Result<()> {
        dense::matmul_parallel(out, a.view().transpose(), b.view());
        Ok(())
    }

    fn product_with_transpose(&self, out: &mut Matrix<T>, a: &Matrix<T>, b: &Matrix<T>) -> Result<()> {
        dense::matmul_parallel(out, a.view(), b.view().transpose());
        Ok(())
    }

    fn outer_products(
        &self,
        out: &mut Matrix<T>,
        offset: usize,
        beta: f64,
        a: &Matrix<T>,
        b: &Matrix<T>,
    ) -> Result<()> {
        let (group_size, width) = (a.rows() / out.rows(), out.columns());
        for_each_row_chunk(out, group_size * a.columns() * b.columns() * STREAMING_COST, |first_row, out| {
            vectorized!(for (row, out) in (first_row..).zip(out.chunks_exact_mut(width)) {
                for (position, source_row) in (row * group_size..(row + 1) * group_size).enumerate() {
                    let beta = if position == 0 { T::from_f64(beta) } else { T::ONE };
                    for (out, &a) in out[offset..].chunks_exact_mut(b.columns()).zip(a.row(source_row)) {
                        let entries = out.iter_mut().zip(b.row(source_row));
                        if beta == T::ZERO {
                            entries.for_each(move |(out, &b)| *out = a * b)
                        } else {
                            entries.for_each(move |(out, &b)| *out = beta * *out + a * b)
                        }
                    }
                }
            })
        });
        Ok(())
    }

    fn gram(&self, out: &mut Matrix<T>, beta: f64, alpha: f64, x: &Matrix<T>) -> Result<()> {
        let (beta, alpha) = (T::from_f64(beta), T::from_f64(alpha));
        let is_square = out.rows() == out.columns();
        if is_square && beta == T::ZERO {
            dense::gram(out, Accum::Replace, alpha, x);
            return Ok(());
        }
        if beta != T::ONE {
            out.as_mut_slice().iter_mut().for_each(|value| *value = scale_or_zero(beta, *value));
        }
        if is_square {
            dense::gram(out, Accum::Add, alpha, x);
        } else {
            vectorized!(for row in 0..x.rows() {
                out.as_mut_slice().iter_mut().zip(x.row(row)).for_each(|(sum, &x)| *sum += alpha * x * x);
            });
        }
        Ok(())
    }

    fn qr_update(&self, root: &mut Matrix<T>, beta: f64, alpha: f64, x: &Matrix<T>) -> Result<()> {
        decompose::qr_update(root, [beta, alpha].map(|weight| T::from_f64(weight.sqrt())), x);
        Ok(())
    }

    fn kernel(&self, out: &mut Matrix<T>, pairs: &[(Matrix<T>, Matrix<T>)]) -> Result<()> {
        dense::kernel(out, pairs);
        Ok(())
    }

    fn cholesky(&self, x: &mut Matrix<T>, shift: &f64) -> Result<f64> {
        Ok(if decompose::cholesky(x, T::from_f64(*shift)) { 0.0 } else { 1.0 })
    }

    fn cholesky_solve(&self, x: &mut Matrix<T>, factor: &Matrix<T>) -> Result<()> {
        decompose::cholesky_solve(x, factor);
        Ok(())
    }

    fn solve_triangular(&self, x: &mut Matrix<T>, factor: &Matrix<T>) -> Result<()> {
        decompose::solve_triangular(x, factor);
        Ok(())
    }

    fn decompose_symmetric(&self, vectors: &mut Matrix<T>, values: &mut Matrix<T>, x: &Matrix<T>) -> Result<f64> {
        Ok(if decompose::decompose_symmetric(vectors, values.as_mut_slice(), x) { 0.0 } else { 1.0 })
    }

    fn cholesky_inverse(&self, out: &mut Matrix<T>, factor: &mut Matrix<T>) -> Result<()> {
        decompose::cholesky_inverse(out, factor);
        Ok(())
    }

    fn for_each<Item: Send>(
        &self,
        items: &mut [Item],
        cost: usize,
        work: impl Fn(usize, &mut Item) -> Result<()> + Sync,
    ) -> Result<()> {
        if count_tasks(cost) == 1 {
            return items.iter_mut().enumerate().try_for_each(|(index, item)| work(index, item));
        }
        items.par_iter_mut().with_max_len(1).enumerate().try_for_each(|(index, item)| work(index, item))
    }

    fn run<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        in_pool(None, work)
    }

    fn read<const N: usize>(&self, scalars: [f64; N]) -> Result<[f64; N]> {
        Ok(scalars)
    }
}
