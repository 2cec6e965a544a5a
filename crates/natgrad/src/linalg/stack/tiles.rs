//! Products of a matrix in host memory with a block-diagonal matrix, on faer.

use faer::linalg::matmul::matmul;
use faer::reborrow::ReborrowMut;
use faer::{Accum, MatMut, MatRef, Par};

use super::{Side, Tiling};
use crate::Real;

/// The tiles in `entries`, each in row-major order.
pub(super) fn iter_tiles<T>(entries: &[T], tile_dim: usize) -> impl Iterator<Item = MatRef<'_, T>> {
    entries.chunks_exact(tile_dim * tile_dim).map(move |tile| MatRef::from_row_major_slice(tile, tile_dim, tile_dim))
}

/// Like [`iter_tiles`].
pub(super) fn iter_tiles_mut<T>(entries: &mut [T], tile_dim: usize) -> impl Iterator<Item = MatMut<'_, T>> {
    entries
        .chunks_exact_mut(tile_dim * tile_dim)
        .map(move |tile| MatMut::from_row_major_slice_mut(tile, tile_dim, tile_dim))
}

/// A block-diagonal orthogonal matrix Q on one side.
#[derive(Clone, Copy)]
pub(super) struct Rotation<'a, T> {
    pub side: Side,
    pub tiling: Tiling,
    pub tiles: &'a [T],
    pub is_inverse: bool,
}

impl<T: Real> Rotation<'_, T> {
    /// Writes or adds scale·Qᵀx on the left and scale·xQ on the right, or the inverse rotation, to `out`.
    /// Each of `out` and `x` may lack the padding of this side.
    pub fn apply(self, out: MatMut<'_, T>, accumulate: Accum, scale: T, x: MatRef<'_, T>) {
        let (mut out, x) = if self.side == Side::Left { (out, x) } else { (out.transpose_mut(), x.transpose()) };
        let tile_dim = self.tiling.tile_dim;
        for (index, tile) in iter_tiles(self.tiles, tile_dim).enumerate() {
            let start = index * tile_dim;
            let (out_count, x_count) = (tile_dim.min(out.nrows() - start), tile_dim.min(x.nrows() - start));
            let tile = if self.is_inverse { tile } else { tile.transpose() };
            let (out, x) = (out.rb_mut().subrows_mut(start, out_count), x.subrows(start, x_count));
            matmul(out, accumulate, tile.submatrix(0, 0, out_count, x_count), x, scale, Par::Seq);
        }
    }
}
