//! The Fisher information matrix F = mean over rows of JᵀHJ, with one interface for every [`Structure`].
//!
//! J is the Jacobian of the model's outputs in its parameters, and H is the likelihood's Fisher information in those
//! outputs. [`Kind`] selects the exact, Monte Carlo or empirical Fisher. If the outputs are natural parameters, the
//! exact Fisher is the generalized Gauss-Newton matrix: Martens (2020), "New insights and perspectives on the natural
//! gradient method", arXiv:1412.1193.
//!
//! | file | method |
//! |---|---|
//! | `dense.rs` | the dense and block-diagonal Fisher, by Cholesky or QR factorization |
//! | `sample_space.rs` | the Woodbury identity |
//! | `matrix_free.rs` | Fisher-vector products and preconditioned conjugate gradient |
//! | `kronecker.rs`, `partition.rs` | the Kronecker factors, and their block-diagonal approximation |
//! | `kfac.rs` | K-FAC, with factored Tikhonov damping and the pi correction |
//! | `spectral.rs`, `eigenbasis.rs` | EKFAC's eigenvalue correction, the diagonal Fisher and the identity |
//! | `whitening.rs` | Kronecker whitening, which only the optimizer has |
//! | `moving_average.rs` | the exponential moving average of the statistics |

mod approximation;
mod batches;
mod dense;
mod eigenbasis;
mod file;
mod kfac;
mod kronecker;
mod matrix_free;
mod moving_average;
mod partition;
mod sample_space;
mod settings;
mod spectral;
mod state;
mod whitening;

use rand::RngExt;
use rand_distr::StandardNormal;

pub use crate::objective::Kind;
use approximation::FisherApproximation;
use batches::accumulate_batches;
pub use matrix_free::Convergence;
pub use partition::{FactorPartition, fit_tiles};
pub use settings::{Settings, Structure};
pub(crate) use state::{CurvatureState, check_damping};
use state::{FisherStorage, WHITENING_IS_NO_FISHER};

use crate::linalg::Block;
use crate::linalg::backend::Backend;
use crate::linalg::backend::blocks::{check_shapes, dot, flatten, sum_scalars, unflatten, zeros};
use crate::objective::{Batch, Batches};
use crate::{Error, Matrix, Random, Result};

/// The Fisher of a model at fixed parameters, as a mean over the accumulated rows.
///
/// Vectors have the parameters' shape: one matrix for each block. The damping λ always means F + λI exactly.
/// The factorization for the last damping is cached, so further solves, samples and log-determinants are cheap.
///
/// ```
#[doc = include_str!("../../examples/fisher.rs")]
/// ```
pub struct Fisher<'a, B: Backend> {
    state: CurvatureState<B>,
    /// The batches that the matrix-free structure iterates over for each product.
    batches: Vec<Box<dyn Batches<B> + Send + 'a>>,
    row_count: usize,
}

impl<'a, B: Backend> Fisher<'a, B> {
    /// An empty Fisher for parameters with the shapes `blocks`. Fails if it would exceed `settings.memory_limit`.
    pub fn new(backend: B, blocks: &[Block], mut settings: Settings) -> Result<Self> {
        if settings.structure == Structure::Whitening {
            settings.structure = Structure::Kfac;
        }
        Ok(Self { state: CurvatureState::new(backend, blocks, settings, None)?, batches: Vec::new(), row_count: 0 })
    }

    /// How it is computed and stored.
    pub fn settings(&self) -> &Settings {
        &self.state.settings
    }

    /// The shapes of the parameters.
    pub fn blocks(&self) -> &[Block] {
        &self.state.blocks
    }

    /// The number n of accumulated rows. The asymptotic covariance of the parameter estimates is (nF)⁻¹.
    #[doc(alias = "row_count")]
    pub fn rows(&self) -> usize {
        self.row_count
    }

    /// Adds `batches` to the mean. Only the matrix-free structure keeps the batches.
    /// EKFAC computes its eigenbasis in the first call, and corrects its eigenvalues in every call.
    pub fn accumulate(&mut self, batches: impl Batches<B> + Send + 'a) -> Result<()> {
        self.state.backend.clone().run(|| self.accumulate_in_pool(batches))
    }

    fn accumulate_in_pool(&mut self, mut batches: impl Batches<B> + Send + 'a) -> Result<()> {
        let CurvatureState { backend, blocks, settings, storage, .. } = &mut self.state;
        match storage {
            FisherStorage::Stored(approximation) if self.row_count == 0 => {
                approximation.prepare(backend, &mut batches, blocks, settings.kind)?
            }
            FisherStorage::Stored(_) => {}
            FisherStorage::Whitening(_) => unreachable!("{WHITENING_IS_NO_FISHER}"),
            FisherStorage::MatrixFree(matrix_free) => {
                let mut row_count = self.row_count;
                accumulate_batches(backend, &mut batches, blocks, &mut row_count, |batch, _| {
                    batch.check_finite(settings.kind)
                })?;
                matrix_free.reset_preconditioner();
                self.batches.push(Box::new(batches));
                (self.row_count, self.state.factorized_damping) = (row_count, None);
                return Ok(());
            }
        }
        self.state.accumulate_batches(&mut batches, &mut self.row_count)
    }

    /// Adds one batch that cannot be iterated again, such as a batch of a stream.
    pub fn accumulate_batch(&mut self, mut batch: &mut dyn Batch<B>) -> Result<()> {
        let structure = self.settings().structure;
        if structure == Structure::MatrixFree || (structure == Structure::Ekfac && self.row_count == 0) {
            return Err(Error::Unsupported(format!(
                "the {structure} structure needs more than one pass over its first batches: give them to accumulate"
            )));
        }
        self.state.accumulate_batches(&mut batch, &mut self.row_count)
    }

    /// The Fisher-vector product Fv.
    #[doc(alias("fvp", "matvec"))]
    pub fn multiply(&mut self, v: &[B::Matrix]) -> Result<Vec<B::Matrix>> {
        let mut out = self.allocate_zeros_like(v)?;
        self.state.backend.clone().run(|| self.state.multiply(&mut self.batches, v, &mut out))?;
        self.require_finite(out)
    }

    /// vᵀFv, which is about twice the KL divergence of the step v.
    pub fn quadratic_form(&mut self, v: &[B::Matrix]) -> Result<f64> {
        let product = self.multiply(v)?;
        self.read_finite(dot(&self.state.backend, v, &product)?)
    }

    /// (F + λI)⁻¹v, for λ = `damping`. Fails if conjugate gradient does not converge.
    pub fn solve(&mut self, v: &[B::Matrix], damping: f64) -> Result<Vec<B::Matrix>> {
        match self.solve_partly(v, damping)? {
            (_, Some(Convergence { converged: false, iterations, residual })) => {
                Err(Error::NotConverged { iterations, residual })
            }
            (solution, _) => Ok(solution),
        }
    }

    /// Like [`solve`](Self::solve), but returns conjugate gradient's last iterate even if it has not converged.
    /// The [`Convergence`] is `None` for the structures that solve directly.
    #[doc(alias = "solve_inexact")]
    pub fn solve_partly(&mut self, v: &[B::Matrix], damping: f64) -> Result<(Vec<B::Matrix>, Option<Convergence>)> {
        let mut out = self.allocate_zeros_like(v)?;
        self.check_finite(v)?;
        let convergence = self.state.backend.clone().run(|| {
            self.state.factorize(&mut self.batches, damping)?;
            self.state.solve(&mut self.batches, v, &mut out)
        })?;
        Ok((self.require_finite(out)?, convergence))
    }

    /// The diagonal of F, in the parameters' shape.
    pub fn diagonal(&mut self) -> Result<Vec<B::Matrix>> {
        let mut out = self.allocate_zeros()?;
        match &mut self.state.storage {
            FisherStorage::Stored(approximation) => {
                approximation.write_diagonal(&self.state.backend, &mut out).map(|()| out)
            }
            FisherStorage::MatrixFree(_) => self.rebuild_with_structure(Structure::Diagonal)?.diagonal(),
            FisherStorage::Whitening(_) => unreachable!("{WHITENING_IS_NO_FISHER}"),
        }
    }

    /// The trace of F.
    pub fn trace(&mut self) -> Result<f64> {
        let diagonal = self.diagonal()?;
        self.read_finite(sum_scalars::<B>(diagonal.iter().map(|block| self.state.backend.sum(block)))?)
    }

    /// ln det(F + λI).
    pub fn log_determinant(&mut self, damping: f64) -> Result<f64> {
        let (backend, approximation) = self.require_factorized("give a log-determinant", damping)?;
        let value = approximation.log_determinant(backend)?;
        self.read_finite(value)
    }

    /// A sample from N(0, (F + λI)⁻¹).
    #[doc(alias = "sample")]
    pub fn draw(&mut self, damping: f64, random: &mut Random) -> Result<Vec<B::Matrix>> {
        let mut out = self.allocate_zeros()?;
        let (backend, approximation) = self.require_factorized("draw", damping)?;
        let mut sample_normal =
            |rows, columns| backend.upload(&Matrix::from_fn(rows, columns, |_, _| random.sample(StandardNormal)));
        approximation.sample(backend, &mut sample_normal, &mut out).map(|()| out)
    }

    /// F as one matrix. Parameters are ordered by block, and in row-major order within a block.
    pub fn to_dense(&mut self) -> Result<B::Matrix> {
        let mut one_hot = self.allocate_zeros()?;
        let CurvatureState { backend, blocks, settings, storage, .. } = &mut self.state;
        let size: usize = blocks.iter().map(Block::parameter_count).sum();
        let bytes = (size as f64).powi(2) * backend.entry_bytes() as f64;
        if bytes > settings.memory_limit as f64 {
            return Err(Error::Memory(format!(
                "a dense matrix for {size} parameters needs {:.1} MB, and the memory limit is {:.1} MB: \
                 use products or the diagonal, or raise the limit",
                bytes / 1e6,
                settings.memory_limit as f64 / 1e6
            )));
        }
        let mut dense = backend.zeros(size, size)?;
        if let FisherStorage::Stored(approximation) = storage
            && approximation.write_dense(backend, &mut dense)?
        {
            return Ok(dense);
        }
        let backend = backend.clone();
        for index in 0..size {
            unflatten(
                &backend,
                &mut one_hot,
                &backend.upload(&Matrix::from_fn(1, size, |_, column| f64::from(column == index)))?,
            )?;
            flatten(&backend, &mut dense, index * size, &self.multiply(&one_hot)?)?;
        }
        Ok(dense)
    }

    /// Accumulates the batches of a matrix-free Fisher into a new Fisher with the given `structure`.
    fn rebuild_with_structure(&mut self, structure: Structure) -> Result<Self> {
        let mut other =
            Self::new(self.state.backend.clone(), self.blocks(), Settings { structure, ..*self.settings() })?;
        other.state.accumulate_batches(&mut self.batches, &mut other.row_count)?;
        Ok(other)
    }

    fn require_stored(&mut self, action: &str) -> Result<(&B, &mut dyn FisherApproximation<B>)> {
        self.check_not_empty()?;
        self.state.require_stored(action)
    }

    fn require_factorized(&mut self, action: &str, damping: f64) -> Result<(&B, &mut dyn FisherApproximation<B>)> {
        self.require_stored(action)?;
        self.state.factorize(&mut self.batches, damping)?;
        self.require_stored(action)
    }

    fn check_not_empty(&self) -> Result<()> {
        if self.row_count == 0 && self.settings().structure != Structure::Identity {
            return Err(Error::Data("the Fisher has no rows yet: accumulate some first".into()));
        }
        Ok(())
    }

    /// Allocates a result in the parameters' shape.
    fn allocate_zeros(&self) -> Result<Vec<B::Matrix>> {
        self.check_not_empty()?;
        zeros(&self.state.backend, self.blocks())
    }

    fn allocate_zeros_like(&self, v: &[B::Matrix]) -> Result<Vec<B::Matrix>> {
        check_shapes(&self.state.backend, "the vector's matrices", v, self.blocks())?;
        self.allocate_zeros()
    }

    fn read_finite(&self, value: B::Scalar) -> Result<f64> {
        let [value] = self.state.backend.read([value])?;
        let message = "the vector or the result is not finite: remove NaN from the vector, scale it down or use f64";
        if value.is_finite() { Ok(value) } else { Err(Error::Data(message.into())) }
    }

    fn check_finite(&self, v: &[B::Matrix]) -> Result<()> {
        self.read_finite(sum_scalars::<B>(v.iter().map(|block| self.state.backend.sum(block)))?).map(drop)
    }

    fn require_finite(&self, result: Vec<B::Matrix>) -> Result<Vec<B::Matrix>> {
        self.check_finite(&result).map(|()| result)
    }
}
