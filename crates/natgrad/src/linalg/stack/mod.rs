//! The [`StackBackend`] trait: batched operations on a stack of equally shaped blocks.
//!
//! No operation reads a value on the host, so a device never has to be waited for.

mod cpu;
mod tiles;

use std::ops::DerefMut;

pub use cpu::{CpuStack, HostBuffer};

use crate::Result;

/// The rows or the columns of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The rows, which a matrix acts on from the left.
    Left,
    /// The columns.
    Right,
}

impl Side {
    /// Both sides, in the order of every per-side array.
    pub const BOTH: [Self; 2] = [Self::Left, Self::Right];

    /// The other side.
    pub fn opposite(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

/// The partition of one side into equal tiles. The last tile is padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The dimension without padding.
    pub dim: usize,
    /// The dimension of a tile. With 1, a block-diagonal matrix on this side is diagonal.
    pub tile_dim: usize,
}

impl Tiling {
    /// The number of tiles.
    pub fn count_tiles(self) -> usize {
        self.dim.div_ceil(self.tile_dim)
    }

    /// The dimension with padding.
    pub fn padded_dim(self) -> usize {
        self.count_tiles() * self.tile_dim
    }

    /// Whether the tiles are larger than one entry.
    pub fn is_dense(self) -> bool {
        self.tile_dim > 1
    }

    /// The entries of a block-diagonal matrix with these tiles, or 0 if it is diagonal.
    pub fn count_tile_entries(self) -> usize {
        if self.is_dense() { self.padded_dim() * self.tile_dim } else { 0 }
    }
}

/// Batched operations on one stack of blocks. Its tensors hold, for each block, one of:
///
/// - a *scalar*
/// - a *vector* of one side, with an entry for each padded row or column
/// - a padded *matrix*
/// - the *tiles* of a block-diagonal matrix of one side.
pub trait StackBackend {
    /// A tensor, which may be borrowed from the caller.
    type Tensor: ?Sized;
    /// A tensor that an operation has allocated.
    type Owned: DerefMut<Target = Self::Tensor>;

    /// The tilings of the left and right sides.
    fn get_tilings(&self) -> [Tiling; 2];

    /// The matrices scale·Lᵀ·x·R, for unpadded matrices `x` and the tiles `[L, R]`. A side that is not dense is skipped.
    fn rotate(&self, x: &Self::Tensor, scale: &Self::Tensor, bases: [&Self::Tensor; 2]) -> Result<Self::Owned>;

    /// out ← out − scale·L·x·Rᵀ, without the padding.
    fn subtract_rotated(
        &self,
        out: &mut Self::Tensor,
        x: Self::Owned,
        scale: &Self::Tensor,
        bases: [&Self::Tensor; 2],
    ) -> Result<()>;

    /// x ← Uᵀx on the left, or xU on the right, for the tiles U.
    fn rotate_side(&self, side: Side, x: &mut Self::Tensor, tiles: &Self::Tensor) -> Result<()>;

    /// Moves `[left, right]` by `weight` towards the vectors Σⱼ x²ᵢⱼ·rⱼ and Σᵢ x²ᵢⱼ·lᵢ, for `scales` = `[l, r]`.
    fn average_squares(
        &self,
        averages: [&mut Self::Tensor; 2],
        weight: f64,
        x: &Self::Tensor,
        scales: [&Self::Tensor; 2],
    ) -> Result<()>;

    /// Moves `tiles` by `weight` towards those of x·diag(scale)·xᵀ on the left, or xᵀ·diag(scale)·x on the right.
    fn average_gram(
        &self,
        side: Side,
        tiles: &mut Self::Tensor,
        weight: f64,
        x: &Self::Tensor,
        scale: &Self::Tensor,
    ) -> Result<()>;

    /// Moves `average` by `weights[0]` towards x. With P = √(l·rᵀ) for `scales` = `[l, r]`, a = P∘average before that
    /// and b = P∘x, it replaces x with a + `weights[1]`·(b − a). Returns the norms.
    fn average_and_scale(
        &self,
        average: &mut Self::Tensor,
        weights: [f64; 2],
        x: &mut Self::Owned,
        scales: [&Self::Tensor; 2],
    ) -> Result<Norms<Self::Owned>>;

    /// out ← 1/(x/mean(x) + shift) for a vector `x`, or ones if `x` is zero.
    fn invert_normalized(&self, out: &mut Self::Tensor, x: &Self::Tensor, shift: f64) -> Result<()>;

    /// The scalars numerator/max(denominator, min_denominator).
    fn divide_bounded(
        &self,
        numerator: &Self::Tensor,
        denominator: &Self::Tensor,
        min_denominator: &Self::Tensor,
    ) -> Result<Self::Owned>;

    /// The tiles of x/(its mean diagonal entry) + shift·I, with columns sorted by decreasing diagonal entry.
    fn shift_and_sort(&self, side: Side, x: &Self::Tensor, shift: f64) -> Result<Self::Owned>;

    /// The orthogonal factor of each tile's QR decomposition, by Cholesky QR in double precision. Where that fails,
    /// it is the tile of `fallback`.
    fn orthonormalize(&self, side: Side, x: &Self::Tensor, fallback: &Self::Tensor) -> Result<Self::Owned>;

    /// The tiles of ab, or of aᵀb if `is_transposed`.
    fn multiply_tiles(
        &self,
        side: Side,
        a: &Self::Tensor,
        is_transposed: bool,
        b: &Self::Tensor,
    ) -> Result<Self::Owned>;

    /// Writes the diagonal of `tiles` to the vector `out`, with negative entries as 0.
    fn copy_diagonal(&self, side: Side, out: &mut Self::Tensor, tiles: &Self::Tensor) -> Result<()>;

    /// out ← x.
    fn copy(&self, out: &mut Self::Tensor, x: &Self::Tensor) -> Result<()>;
}

/// The scalars that [`StackBackend::average_and_scale`] returns.
#[derive(Clone, Copy, Debug, Default)]
pub struct Norms<S> {
    /// ‖a‖.
    pub average: S,
    /// ‖b‖.
    pub sample: S,
    /// The 4-norm of b.
    pub sample_4: S,
    /// Σ aᵢⱼbᵢⱼ.
    pub inner_product: S,
    /// The norm of the new x.
    pub result: S,
}

impl<S> Norms<S> {
    /// The scalars in the order of the fields.
    pub fn from_array([average, sample, sample_4, inner_product, result]: [S; 5]) -> Self {
        Self { average, sample, sample_4, inner_product, result }
    }

    /// The inverse of [`from_array`](Self::from_array).
    pub fn into_array(self) -> [S; 5] {
        [self.average, self.sample, self.sample_4, self.inner_product, self.result]
    }
}
