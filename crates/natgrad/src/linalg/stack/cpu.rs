//! The [`StackBackend`] for slices of host memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatRef, Par};

use super::tiles::{Rotation, iter_tiles, iter_tiles_mut};
use super::{Norms, Side, StackBackend, Tiling};
use crate::linalg::backend::cpu::flush_to_zero;
use crate::linalg::backend::decompose::cholesky;
use crate::linalg::backend::dense::{lower_gram, symmetrize, view_as_matrix};
use crate::linalg::real::{sum_pairs, vectorized};
use crate::{Matrix, Real, Result};

/// A stack of one block, whose intermediate results then stay in the cache. Each operation runs on the calling thread.
/// It panics if the length of a slice disagrees with the tilings.
#[derive(Clone, Copy, Debug)]
pub struct CpuStack<T> {
    tilings: [Tiling; 2],
    entry_type: PhantomData<T>,
}

/// An owned, aligned slice.
pub struct HostBuffer<T>(Matrix<T>);

impl<T: Real> HostBuffer<T> {
    fn zeros(length: usize) -> Self {
        Self(Matrix::zeros(1, length))
    }

    fn from_scalar(value: f64) -> Self {
        Self(Matrix::from_rows(&[[T::from_f64(value)]]))
    }
}

impl<T: Real> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T: Real> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.0.as_mut_slice()
    }
}

fn view_rows<T>(entries: &[T], columns: usize) -> MatRef<'_, T> {
    MatRef::from_row_major_slice(entries, entries.len() / columns, columns)
}

#[inline(always)]
fn interpolate<T: Real>(start: T, end: T, weight: T) -> T {
    flush_to_zero(start + weight * (end - start))
}

fn compute_roots<T: Real>(x: &[T]) -> Vec<T> {
    x.iter().map(|&entry| entry.sqrt()).collect()
}

impl<T: Real> CpuStack<T> {
    /// The backend for one block with these tilings of its rows and columns.
    pub fn new(tilings: [Tiling; 2]) -> Self {
        Self { tilings, entry_type: PhantomData }
    }

    fn get_padded_width(&self) -> usize {
        self.tilings[1].padded_dim()
    }

    fn get_tile_dim(&self, side: Side) -> usize {
        self.tilings[side as usize].tile_dim
    }

    fn create_rotation<'a>(&self, side: Side, tiles: &'a [T], is_inverse: bool) -> Option<Rotation<'a, T>> {
        let tiling = self.tilings[side as usize];
        tiling.is_dense().then_some(Rotation { side, tiling, tiles, is_inverse })
    }
}

impl<T: Real> StackBackend for CpuStack<T> {
    type Tensor = [T];
    type Owned = HostBuffer<T>;

    fn get_tilings(&self) -> [Tiling; 2] {
        self.tilings
    }

    fn rotate(&self, x: &[T], scale: &[T], [left, right]: [&[T]; 2]) -> Result<HostBuffer<T>> {
        let ([rows, columns], scale) = (self.tilings, scale[0]);
        let mut out = HostBuffer::zeros(rows.padded_dim() * columns.padded_dim());
        let (out_view, x_view) = (view_as_matrix(&mut out, columns.padded_dim()), view_rows(x, columns.dim));
        match (self.create_rotation(Side::Left, left, false), self.create_rotation(Side::Right, right, false)) {
            (Some(left), Some(right)) => {
                let mut intermediate = Matrix::zeros(rows.padded_dim(), columns.dim);
                left.apply(intermediate.view_mut(), Accum::Replace, scale, x_view);
                right.apply(out_view, Accum::Replace, T::ONE, intermediate.view());
            }
            (Some(rotation), None) | (None, Some(rotation)) => rotation.apply(out_view, Accum::Replace, scale, x_view),
            (None, None) => vectorized!(out.iter_mut().zip(x).for_each(|(out, &x)| *out = scale * x)),
        }
        Ok(out)
    }

    fn subtract_rotated(&self, out: &mut [T], x: HostBuffer<T>, scale: &[T], [left, right]: [&[T]; 2]) -> Result<()> {
        let ([rows, columns], scale) = (self.tilings, -scale[0]);
        let x_view = view_rows(&x, columns.padded_dim());
        match (self.create_rotation(Side::Left, left, true), self.create_rotation(Side::Right, right, true)) {
            (Some(left), Some(right)) => {
                let mut intermediate = Matrix::zeros(rows.padded_dim(), columns.dim);
                right.apply(intermediate.view_mut(), Accum::Replace, T::ONE, x_view);
                left.apply(view_as_matrix(out, columns.dim), Accum::Add, scale, intermediate.view());
            }
            (Some(rotation), None) | (None, Some(rotation)) => {
                rotation.apply(view_as_matrix(out, columns.dim), Accum::Add, scale, x_view);
            }
            (None, None) => vectorized!(out.iter_mut().zip(&*x).for_each(|(out, &x)| *out += scale * x)),
        }
        Ok(())
    }

    fn rotate_side(&self, side: Side, x: &mut [T], tiles: &[T]) -> Result<()> {
        if let Some(rotation) = self.create_rotation(side, tiles, false) {
            let (mut out, width) = (HostBuffer::zeros(x.len()), self.get_padded_width());
            rotation.apply(view_as_matrix(&mut out, width), Accum::Replace, T::ONE, view_rows(x, width));
            x.copy_from_slice(&out);
        }
        Ok(())
    }

    fn average_squares(&self, averages: [&mut [T]; 2], weight: f64, x: &[T], scales: [&[T]; 2]) -> Result<()> {
        let ([left, right], [left_scales, right_scales], weight) = (averages, scales, T::from_f64(weight));
        vectorized!({
            right.iter_mut().for_each(|average| *average = interpolate(*average, T::ZERO, weight));
            for ((row, left), &left_scale) in x.chunks_exact(right.len()).zip(left).zip(left_scales) {
                let coefficient = weight * left_scale;
                right.iter_mut().zip(row).for_each(|(average, &x)| *average += coefficient * x * x);
                *left = interpolate(*left, sum_pairs(row, right_scales, |x, scale| x * x * scale), weight);
            }
        });
        Ok(())
    }

    fn average_gram(&self, side: Side, tiles: &mut [T], weight: f64, x: &[T], scale: &[T]) -> Result<()> {
        let (width, tile_dim, weight) = (self.get_padded_width(), self.get_tile_dim(side), T::from_f64(weight));
        let (roots, mut scaled) = (compute_roots(scale), HostBuffer::zeros(x.len()));
        vectorized!({
            tiles.iter_mut().for_each(|entry| *entry = interpolate(*entry, T::ZERO, weight));
            for (index, (out, row)) in scaled.chunks_exact_mut(width).zip(x.chunks_exact(width)).enumerate() {
                let entries = out.iter_mut().zip(row);
                match side {
                    Side::Left => entries.zip(&roots).for_each(|((out, &x), &root)| *out = x * root),
                    Side::Right => entries.for_each(|(out, &x)| *out = x * roots[index]),
                }
            }
        });
        let samples =
            if side == Side::Left { view_rows(&scaled, width).transpose() } else { view_rows(&scaled, width) };
        for (index, mut tile) in iter_tiles_mut(tiles, tile_dim).enumerate() {
            lower_gram(
                tile.as_mut().transpose_mut(),
                Accum::Add,
                weight,
                samples.subcols(index * tile_dim, tile_dim),
                1,
            );
            symmetrize(tile);
        }
        Ok(())
    }

    fn average_and_scale(
        &self,
        average: &mut [T],
        weights: [f64; 2],
        x: &mut HostBuffer<T>,
        scales: [&[T]; 2],
    ) -> Result<Norms<HostBuffer<T>>> {
        let ([average_weight, sample_weight], [left, right]) = (weights.map(T::from_f64), scales.map(compute_roots));
        let mut totals = [0.0; 5];
        let rows = average.chunks_exact_mut(right.len()).zip(x.chunks_exact_mut(right.len()));
        vectorized!(for ((average, x), &left) in rows.zip(&left) {
            let [mut average_sum, mut sample_sum, mut fourth_sum, mut product_sum, mut result_sum] = [T::ZERO; 5];
            for ((average, x), &right) in average.iter_mut().zip(x).zip(&right) {
                let (a, b) = (left * right * *average, left * right * *x);
                *average = interpolate(*average, *x, average_weight);
                *x = interpolate(a, b, sample_weight);
                average_sum = average_sum.unordered_add(a * a);
                sample_sum = sample_sum.unordered_add(b * b);
                fourth_sum = fourth_sum.unordered_add((b * b) * (b * b));
                product_sum = product_sum.unordered_add(a * b);
                result_sum = result_sum.unordered_add(*x * *x);
            }
            for (total, sum) in totals.iter_mut().zip([average_sum, sample_sum, fourth_sum, product_sum, result_sum]) {
                *total += sum.as_f64();
            }
        });
        let [average, sample, fourth, product, result] = totals;
        let norms = [average.sqrt(), sample.sqrt(), fourth.sqrt().sqrt(), product, result.sqrt()];
        Ok(Norms::from_array(norms.map(HostBuffer::from_scalar)))
    }

    fn invert_normalized(&self, out: &mut [T], x: &[T], shift: f64) -> Result<()> {
        vectorized!({
            let mean = sum_pairs(x, x, |x, _| x) / T::from_f64(x.len() as f64);
            let shift = mean * T::from_f64(shift);
            out.iter_mut()
                .zip(x)
                .for_each(|(out, &x)| *out = if shift > T::ZERO { mean / (x + shift) } else { T::ONE });
        });
        Ok(())
    }

    fn divide_bounded(&self, numerator: &[T], denominator: &[T], min_denominator: &[T]) -> Result<HostBuffer<T>> {
        Ok(HostBuffer::from_scalar((numerator[0] / denominator[0].max(min_denominator[0])).as_f64()))
    }

    fn shift_and_sort(&self, side: Side, x: &[T], shift: f64) -> Result<HostBuffer<T>> {
        let (dim, mut out) = (self.get_tile_dim(side), HostBuffer::zeros(x.len()));
        for (out, tile) in out.chunks_exact_mut(dim * dim).zip(x.chunks_exact(dim * dim)) {
            let get_diagonal = |index: usize| tile[index * (dim + 1)].as_f64();
            let mean = (0..dim).map(get_diagonal).sum::<f64>() / dim as f64;
            let scale = T::from_f64(1.0 / mean.max(f32::MIN_POSITIVE.into()));
            let mut order = Vec::from_iter(0..dim);
            order.sort_by(|&a, &b| get_diagonal(b).total_cmp(&get_diagonal(a)));
            for (out, row) in out.chunks_exact_mut(dim).zip(tile.chunks_exact(dim)) {
                out.iter_mut().zip(&order).for_each(|(out, &column)| *out = scale * row[column]);
            }
            for (column, &row) in order.iter().enumerate() {
                out[row * dim + column] += T::from_f64(shift);
            }
        }
        Ok(out)
    }

    fn orthonormalize(&self, side: Side, x: &[T], fallback: &[T]) -> Result<HostBuffer<T>> {
        let (dim, mut out) = (self.get_tile_dim(side), HostBuffer::zeros(x.len()));
        out.copy_from_slice(fallback);
        let (mut columns, mut gram) = (Matrix::<f64>::zeros(dim, dim), Matrix::zeros(dim, dim));
        for (out, tile) in out.chunks_exact_mut(dim * dim).zip(x.chunks_exact(dim * dim)) {
            columns.as_mut_slice().iter_mut().zip(tile).for_each(|(wide, entry)| *wide = entry.as_f64());
            lower_gram(gram.view_mut().transpose_mut(), Accum::Replace, 1.0, columns.view(), 1);
            if cholesky(&mut gram, 0.0) {
                solve_lower_triangular_in_place(gram.view().transpose(), columns.view_mut().transpose_mut(), Par::Seq);
                out.iter_mut().zip(columns.as_slice()).for_each(|(out, &wide)| *out = flush_negligible(wide));
            }
        }
        Ok(out)
    }

    fn multiply_tiles(&self, side: Side, a: &[T], is_transposed: bool, b: &[T]) -> Result<HostBuffer<T>> {
        let (dim, mut out) = (self.get_tile_dim(side), HostBuffer::zeros(a.len()));
        for ((out, a), b) in iter_tiles_mut(&mut out, dim).zip(iter_tiles(a, dim)).zip(iter_tiles(b, dim)) {
            matmul(out, Accum::Replace, if is_transposed { a.transpose() } else { a }, b, T::ONE, Par::Seq);
        }
        Ok(out)
    }

    fn copy_diagonal(&self, side: Side, out: &mut [T], tiles: &[T]) -> Result<()> {
        let dim = self.get_tile_dim(side);
        for (out, tile) in out.chunks_exact_mut(dim).zip(tiles.chunks_exact(dim * dim)) {
            out.iter_mut().zip(tile.iter().step_by(dim + 1)).for_each(|(out, &entry)| *out = entry.max(T::ZERO));
        }
        Ok(())
    }

    fn copy(&self, out: &mut [T], x: &[T]) -> Result<()> {
        out.copy_from_slice(x);
        Ok(())
    }
}

/// Rounds an entry of a unit vector. One far below the rounding error becomes 0, or its products would be subnormal.
fn flush_negligible<T: Real>(entry: f64) -> T {
    if entry.abs() < T::epsilon().as_f64().powf(1.5) { T::ZERO } else { T::from_f64(entry) }
}
