//! The [`Backend`] trait: the linear algebra in which the Fisher structures and the optimizer are written.
//!
//! Matrices and scalars are opaque, so they can reside on another device. An optimizer step synchronizes with it
//! through [`Backend::read`] once, plus once for each further trial step or conjugate gradient iteration.

pub(crate) mod blocks;
pub(crate) mod cpu;
pub(crate) mod decompose;
pub(crate) mod dense;

use std::ops::{Add, Div, Mul, Range, Sub};

pub use cpu::Cpu;

use crate::{Matrix, Result};

/// A scalar that may reside on a device. A failure in its arithmetic is reported by [`Backend::read`].
pub trait Scalar:
    Clone + Send + Sync + From<f64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The square root.
    fn sqrt(self) -> Self;
    /// The smaller of two numbers.
    fn min(self, other: Self) -> Self;
    /// The larger of two numbers.
    fn max(self, other: Self) -> Self;
    /// 1 if the number is finite, else 0.
    fn finite_indicator(self) -> Self;

    /// 1 if the number is finite and > 0, else 0.
    fn positive_indicator(self) -> Self {
        (Self::from(1.0) / self.clone().max(0.0.into())).finite_indicator() * self.finite_indicator()
    }
}

impl Scalar for f64 {
    fn sqrt(self) -> Self {
        f64::sqrt(self)
    }

    fn min(self, other: Self) -> Self {
        f64::min(self, other)
    }

    fn max(self, other: Self) -> Self {
        f64::max(self, other)
    }

    fn finite_indicator(self) -> Self {
        self.is_finite().into()
    }
}

/// An elementwise function for [`Backend::map`]. The PyTorch backend looks up its kernel by the variant's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    /// 1/x.
    Reciprocal,
    /// x².
    Square,
    /// √x.
    Root,
    /// ln x.
    Logarithm,
}

/// BLAS- and LAPACK-level operations on matrices. Each writes its result to its first argument.
///
/// If a coefficient `alpha` or `beta` is 0, its matrix is ignored, even if it contains NaN.
/// A backend may store only one triangle of a symmetric matrix, so such a matrix is passed only to the operations
/// that are documented to accept one. A factorization returns a *status* scalar: 0 on success, 1 on failure.
pub trait Backend: Clone + Send + Sync + 'static {
    /// A two-dimensional array.
    type Matrix: Send + Sync + 'static;
    /// A scalar on the same device as the matrices.
    type Scalar: Scalar;

    /// The machine epsilon of the matrix entries.
    fn epsilon(&self) -> f64;

    /// The size of a matrix entry in bytes.
    fn entry_bytes(&self) -> usize {
        if self.epsilon() < f32::EPSILON.into() { 8 } else { 4 }
    }

    /// A new matrix of zeros.
    fn zeros(&self, rows: usize, columns: usize) -> Result<Self::Matrix>;

    /// The numbers of rows and columns of `matrix`.
    fn shape(&self, matrix: &Self::Matrix) -> (usize, usize);

    /// Changes the shape of `matrix`, reusing its memory if possible. The entries become unspecified.
    fn reshape(&self, matrix: &mut Self::Matrix, rows: usize, columns: usize) -> Result<()>;

    /// Copies `x` from host memory to the device.
    fn upload(&self, x: &Matrix<f64>) -> Result<Self::Matrix>;

    /// Copies `x` from the device to host memory.
    fn download(&self, x: &Self::Matrix) -> Result<Matrix<f64>>;

    /// Sets every entry of `out` to `value`.
    fn fill(&self, out: &mut Self::Matrix, value: f64) -> Result<()>;

    /// Copies the range `entries` of `x` into `out`, starting at entry `offset`. Both are indexed in row-major order.
    fn copy(&self, out: &mut Self::Matrix, offset: usize, x: &Self::Matrix, entries: Range<usize>) -> Result<()>;

    /// The given rows and columns of `x`. It may be a view, so neither matrix may be modified while it is in use.
    fn submatrix(&self, x: &Self::Matrix, rows: Range<usize>, columns: Range<usize>) -> Result<Self::Matrix> {
        let (mut out, width) = (self.zeros(rows.len(), columns.len())?, self.shape(x).1);
        for (index, row) in rows.enumerate() {
            self.copy(&mut out, index * columns.len(), x, row * width + columns.start..row * width + columns.end)?;
        }
        Ok(out)
    }

    /// Copies `x` into `out`, with its first entry at `(top, left)`.
    fn copy_submatrix(&self, out: &mut Self::Matrix, (top, left): (usize, usize), x: &Self::Matrix) -> Result<()> {
        let ((rows, columns), width) = (self.shape(x), self.shape(out).1);
        (0..rows).try_for_each(|row| self.copy(out, (top + row) * width + left, x, row * columns..(row + 1) * columns))
    }

    /// out ← beta·out + alpha·x, where both may be symmetric.
    fn axpby(&self, out: &mut Self::Matrix, beta: Self::Scalar, alpha: Self::Scalar, x: &Self::Matrix) -> Result<()>;

    /// x ← factor·x.
    fn scale(&self, x: &mut Self::Matrix, factor: Self::Scalar) -> Result<()> {
        let (rows, columns) = self.shape(x);
        self.axpby(x, factor, 0.0.into(), &self.zeros(rows, columns)?)
    }

    /// out ← beta·out + a∘b, the Hadamard product. If `b` is one row or one column, it is broadcast.
    fn entrywise_product(&self, out: &mut Self::Matrix, beta: f64, a: &Self::Matrix, b: &Self::Matrix) -> Result<()>;

    /// out ← function(x + shift), elementwise.
    fn map(&self, out: &mut Self::Matrix, function: Map, x: &Self::Matrix, shift: &Self::Scalar) -> Result<()>;

    /// The sum of the entries.
    fn sum(&self, x: &Self::Matrix) -> Result<Self::Scalar>;

    /// The smallest entry.
    fn min(&self, x: &Self::Matrix) -> Result<Self::Scalar>;

    /// Σ aᵢⱼbᵢⱼ.
    fn dot(&self, a: &Self::Matrix, b: &Self::Matrix) -> Result<Self::Scalar>;

    /// outᵢ ← beta·outᵢ + Σⱼ aᵢⱼbᵢⱼ, for a column `out`.
    fn row_dots(&self, out: &mut Self::Matrix, beta: f64, a: &Self::Matrix, b: &Self::Matrix) -> Result<()>;

    /// The trace of a symmetric matrix, or of a diagonal matrix that is stored as one row or column.
    fn trace(&self, x: &Self::Matrix) -> Result<Self::Scalar>;

    /// Writes the diagonal of `x` to the row or column `out`. `x` is as in [`Self::trace`], or a Cholesky factor.
    fn diagonal(&self, out: &mut Self::Matrix, x: &Self::Matrix) -> Result<()>;

    /// Fills in both triangles of a symmetric matrix, so that every operation accepts it.
    fn symmetrize(&self, x: &mut Self::Matrix) -> Result<()>;

    /// out ← ab.
    fn product(&self, out: &mut Self::Matrix, a: &Self::Matrix, b: &Self::Matrix) -> Result<()>;

    /// out ← aᵀb.
    fn transposed_product(&self, out: &mut Self::Matrix, a: &Self::Matrix, b: &Self::Matrix) -> Result<()>;

    /// out ← abᵀ.
    fn product_with_transpose(&self, out: &mut Self::Matrix, a: &Self::Matrix, b: &Self::Matrix) -> Result<()>;

    /// Per-example gradients: outᵢ ← beta·outᵢ + vec(aᵢᵀbᵢ), starting at column `offset`, with vec in row-major order.
    ///
    /// The rows of `a` and `b` are split into equal contiguous groups aᵢ and bᵢ, one for each row outᵢ of `out`.
    fn outer_products(
        &self,
        out: &mut Self::Matrix,
        offset: usize,
        beta: f64,
        a: &Self::Matrix,
        b: &Self::Matrix,
    ) -> Result<()>;

    /// out ← beta·out + alpha·xᵀx, which is symmetric. If `out` is one row or column, only the diagonal is computed.
    fn gram(&self, out: &mut Self::Matrix, beta: f64, alpha: f64, x: &Self::Matrix) -> Result<()>;

    /// Updates the upper triangular Cholesky factor R in `root` by a QR decomposition: RᵀR ← beta·RᵀR + alpha·xᵀx.
    fn qr_update(
        &self,
        root: &mut Self::Matrix,
        beta: Self::Scalar,
        alpha: Self::Scalar,
        x: &Self::Matrix,
    ) -> Result<()>;

    /// out ← Σ (aaᵀ)∘(bbᵀ) over the pairs (a, b), which is symmetric.
    fn kernel(&self, out: &mut Self::Matrix, pairs: &[(Self::Matrix, Self::Matrix)]) -> Result<()>;

    /// Replaces the symmetric `x` with the Cholesky factor of x + shift·I.
    /// Returns the status, which is 1 if that matrix is not positive definite.
    fn cholesky(&self, x: &mut Self::Matrix, shift: &Self::Scalar) -> Result<Self::Scalar>;

    /// x ← M⁻¹x, given the Cholesky factor of M.
    fn cholesky_solve(&self, x: &mut Self::Matrix, factor: &Self::Matrix) -> Result<()>;

    /// x ← R⁻¹x, given the Cholesky factor R of M = RᵀR.
    fn solve_triangular(&self, x: &mut Self::Matrix, factor: &Self::Matrix) -> Result<()>;

    /// The eigendecomposition of a symmetric positive semidefinite `x`. Writes the eigenvectors to the rows of
    /// `vectors`, and the eigenvalues to the row or column `values`. Eigenvalues below the rounding error become 0.
    /// Returns the status.
    fn decompose_symmetric(
        &self,
        vectors: &mut Self::Matrix,
        values: &mut Self::Matrix,
        x: &Self::Matrix,
    ) -> Result<Self::Scalar>;

    /// out ← M⁻¹ with both triangles, given the Cholesky factor of M, which it may overwrite.
    fn cholesky_inverse(&self, out: &mut Self::Matrix, factor: &mut Self::Matrix) -> Result<()>;

    /// Calls `work(index, item)` for each item, possibly in parallel. `cost` estimates the total multiply-adds.
    fn for_each<Item: Send>(
        &self,
        items: &mut [Item],
        cost: usize,
        work: impl Fn(usize, &mut Item) -> Result<()> + Sync,
    ) -> Result<()>;

    /// Runs `work`, a long sequence of operations, in the backend's execution context, such as its thread pool.
    fn run<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        work()
    }

    /// Copies `scalars` to the host, which synchronizes with the device.
    fn read<const N: usize>(&self, scalars: [Self::Scalar; N]) -> Result<[f64; N]>;
}
