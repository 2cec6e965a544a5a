//! Matrix products on faer. Each call into faer is sequential, and parallelism is over chunks of rows.
//!
//! A symmetric [`Matrix`] holds its upper triangle, which is the lower one of faer's column-major view.

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::linalg::real::vectorized;
use crate::linalg::threads::{count_tasks, for_each_row_chunk};
use crate::{Matrix, Real};

/// out ← ab, or out + ab, on this thread.
pub(crate) fn matmul_sequential<T: Real>(out: MatMut<'_, T>, accumulate: Accum, a: MatRef<'_, T>, b: MatRef<'_, T>) {
    faer::linalg::matmul::matmul(out, accumulate, a, b, T::ONE, Par::Seq);
}

/// Views `entries` as a row-major matrix with `columns` columns.
pub(crate) fn view_as_matrix<T>(entries: &mut [T], columns: usize) -> MatMut<'_, T> {
    let rows = entries.len() / columns;
    MatMut::from_row_major_slice_mut(entries, rows, columns)
}

/// out ← ab, on all threads.
pub(crate) fn matmul_parallel<T: Real>(out: &mut Matrix<T>, a: MatRef<'_, T>, b: MatRef<'_, T>) {
    assert_eq!((out.rows(), out.columns()), (a.nrows(), b.ncols()), "`out` must have the shape of the product ab");
    for_each_row_chunk(out, b.nrows() * b.ncols(), |first, entries| {
        let out = view_as_matrix(entries, b.ncols());
        let a = a.subrows(first, out.nrows());
        matmul_sequential(out, Accum::Replace, a, b);
    });
}

/// out ← alpha·xᵀx, or out + alpha·xᵀx.
pub(super) fn gram<T: Real>(out: &mut Matrix<T>, accumulate: Accum, alpha: T, x: &Matrix<T>) {
    let task_count = count_tasks(x.rows() * x.columns().pow(2) / 2);
    lower_gram(out.view_mut().transpose_mut(), accumulate, alpha, x.view(), task_count);
}

/// Like [`gram`], for the lower triangle of a faer view, split recursively into about `task_count` tasks.
pub(crate) fn lower_gram<T: Real>(
    out: MatMut<'_, T>,
    accumulate: Accum,
    alpha: T,
    x: MatRef<'_, T>,
    task_count: usize,
) {
    use BlockStructure::{Rectangular, TriangularLower};
    if task_count <= 1 || x.ncols() < 32 {
        let (a, b) = (x.transpose(), x);
        return triangular::matmul(out, TriangularLower, accumulate, a, Rectangular, b, Rectangular, alpha, Par::Seq);
    }
    // The two half-size triangles together cost as much as the off-diagonal block.
    let half = (x.ncols() / 2).next_multiple_of(16);
    let (upper, _, off_diagonal, lower) = out.split_at_mut(half, half);
    let (left, right) = x.split_at_col(half);
    rayon::join(
        || faer::linalg::matmul::matmul(off_diagonal, accumulate, right.transpose(), left, alpha, Par::Seq),
        || {
            rayon::join(
                || lower_gram(upper, accumulate, alpha, left, task_count / 4),
                || lower_gram(lower, accumulate, alpha, right, task_count / 4),
            )
        },
    );
}

/// out ← Σ (aaᵀ)∘(bbᵀ), tile by tile, so that the tiles of aaᵀ and bbᵀ stay in the L1 cache.
pub(super) fn kernel<T: Real>(out: &mut Matrix<T>, pairs: &[(Matrix<T>, Matrix<T>)]) {
    const TILE_HEIGHT: usize = 32;
    const TILE_WIDTH: usize = 96;
    let size = out.rows();
    let cost = size * size / 2 * pairs.iter().map(|(a, b)| a.columns() + b.columns()).sum::<usize>();
    let panels = out.as_mut_slice().par_chunks_mut(TILE_HEIGHT * size).enumerate();
    panels.with_min_len(if count_tasks(cost) > 1 { 1 } else { size }).for_each(|(index, panel)| {
        let (top, height) = (index * TILE_HEIGHT, panel.len() / size);
        let mut tiles = [[T::ZERO; TILE_HEIGHT * TILE_WIDTH]; 2];
        panel.fill(T::ZERO);
        for left in (top..size).step_by(TILE_WIDTH) {
            let width = TILE_WIDTH.min(size - left);
            for (a, b) in pairs {
                for (tile, x) in tiles.iter_mut().zip([a.view(), b.view()]) {
                    let (rows, columns) = (x.subrows(top, height), x.subrows(left, width).transpose());
                    matmul_sequential(
                        view_as_matrix(&mut tile[..height * width], width),
                        Accum::Replace,
                        rows,
                        columns,
                    );
                }
                let tile_rows = tiles[0].chunks_exact(width).zip(tiles[1].chunks_exact(width));
                vectorized!(for (row, (a, b)) in panel.chunks_exact_mut(size).zip(tile_rows) {
                    for (sum, (&a, &b)) in row[left..].iter_mut().zip(a.iter().zip(b)) {
                        *sum += a * b;
                    }
                });
            }
        }
    });
}

/// Copies the upper triangle to the lower one, by recursive blocking for cache locality.
pub(crate) fn symmetrize<T: Real>(x: MatMut<'_, T>) {
    let half = x.nrows() / 2;
    if half > 0 {
        let (first, upper, mut lower, second) = x.split_at_mut(half, half);
        for top in (0..half).step_by(16) {
            let height = 16.min(half - top);
            lower.rb_mut().subcols_mut(top, height).copy_from(upper.rb().subrows(top, height).transpose());
        }
        symmetrize(first);
        symmetrize(second);
    }
}
