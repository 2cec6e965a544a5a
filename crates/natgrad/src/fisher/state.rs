//! A Fisher of any structure with its cached factorization, for [`Fisher`](super::Fisher) and for the optimizer.

use super::approximation::{FisherApproximation, UpdateRequest};
use super::batches::accumulate_batches;
use super::dense::Dense;
use super::kfac::Kfac;
use super::matrix_free::MatrixFree;
use super::sample_space::SampleSpace;
use super::spectral::Spectral;
use super::whitening::Whitening;
use super::{Convergence, FactorPartition, Settings, Structure};
use crate::linalg::Block;
use crate::linalg::backend::Backend;
use crate::objective::{Batch, Batches};
use crate::{Error, Result};

pub(super) const WHITENING_IS_NO_FISHER: &str = "`Fisher::new` replaces the whitening structure with K-FAC";

pub(super) enum FisherStorage<B: Backend> {
    Stored(Box<dyn FisherApproximation<B>>),
    MatrixFree(Box<MatrixFree<B>>),
    /// Only the optimizer has it.
    Whitening(Whitening<B>),
}

/// The curvature estimate and its factorization.
pub(crate) struct CurvatureState<B: Backend> {
    pub backend: B,
    pub blocks: Vec<Block>,
    pub settings: Settings,
    pub(super) storage: FisherStorage<B>,
    /// The damping of the cached factorization, or `None` if there is no valid one.
    pub factorized_damping: Option<f64>,
    /// The status of the factorization, in training.
    pub status: B::Scalar,
}

pub(crate) fn check_damping(damping: f64) -> Result<()> {
    if damping >= 0.0 && damping.is_finite() {
        return Ok(());
    }
    Err(Error::Setting(format!("the damping is {damping}: it must be finite and >= 0")))
}

impl<B: Backend> CurvatureState<B> {
    /// Given `partitions`, which are only for K-FAC, the caller is responsible for memory and the limit is ignored.
    pub fn new(
        backend: B,
        blocks: &[Block],
        mut settings: Settings,
        partitions: Option<&[[FactorPartition; 2]]>,
    ) -> Result<Self> {
        if blocks.is_empty() {
            return Err(Error::Setting("the model has no parameters: give it at least one block".into()));
        }
        if let Some(index) = blocks.iter().position(|block| block.parameter_count() == 0) {
            return Err(Error::Setting(format!("block {index} of the model has no parameters: give it at least one")));
        }
        settings.validate()?;
        if let Some(partitions) = partitions {
            if settings.structure != Structure::Kfac || partitions.len() != blocks.len() {
                return Err(Error::Setting(format!(
                    "partitioned factors need the kfac structure and one pair of partitions for each of the {} blocks, \
                     got the {} structure and {} pairs",
                    blocks.len(),
                    settings.structure,
                    partitions.len()
                )));
            }
            settings.memory_limit = usize::MAX;
        }
        settings.check_memory(blocks, 0, backend.entry_bytes())?;
        fn to_storage<B: Backend>(approximation: impl FisherApproximation<B> + 'static) -> FisherStorage<B> {
            FisherStorage::Stored(Box::new(approximation))
        }
        let storage = match settings.structure {
            Structure::Dense => to_storage(Dense::new(&backend, blocks, blocks.len(), settings.triangular_root)?),
            Structure::SampleSpace => to_storage(SampleSpace::new(&backend, blocks)?),
            Structure::MatrixFree => FisherStorage::MatrixFree(Box::new(MatrixFree::new(&backend, blocks, &settings)?)),
            Structure::Block => to_storage(Dense::new(&backend, blocks, 1, settings.triangular_root)?),
            Structure::Ekfac => to_storage(Spectral::new_ekfac(&backend, blocks, &settings)?),
            Structure::Kfac => to_storage(Kfac::new(
                &backend,
                blocks,
                &settings,
                partitions.unwrap_or(&settings.partition_factors(blocks)),
            )?),
            Structure::Diagonal => to_storage(Spectral::new_diagonal(&backend, blocks)?),
            Structure::Identity => to_storage(Spectral::new_identity(&backend, blocks)?),
            Structure::Whitening => FisherStorage::Whitening(Whitening::new(&backend, blocks)?),
        };
        Ok(Self { backend, blocks: blocks.to_vec(), settings, storage, factorized_damping: None, status: 0.0.into() })
    }

    /// The stored approximation, or an error that the matrix-free structure does not support `action`.
    pub(super) fn require_stored(&mut self, action: &str) -> Result<(&B, &mut dyn FisherApproximation<B>)> {
        match &mut self.storage {
            FisherStorage::Stored(approximation) => Ok((&self.backend, &mut **approximation)),
            FisherStorage::MatrixFree(_) => Err(Error::Unsupported(format!(
                "the matrix-free structure cannot {action}: use dense or sample-space, or ekfac to approximate"
            ))),
            FisherStorage::Whitening(_) => unreachable!("{WHITENING_IS_NO_FISHER}"),
        }
    }

    /// As [`FisherApproximation::state_tensors_mut`].
    pub fn state_tensors_mut(&mut self) -> Result<Vec<&mut B::Matrix>> {
        match &mut self.storage {
            FisherStorage::Stored(approximation) => approximation.state_tensors_mut(&self.backend),
            FisherStorage::MatrixFree(matrix_free) => matrix_free.state_tensors_mut(&self.backend),
            FisherStorage::Whitening(whitening) => Ok(whitening.state_tensors_mut(&self.backend)),
        }
    }

    /// Whether conjugate gradient uses its K-FAC preconditioner, or `None` if there is no such preconditioner.
    pub fn is_preconditioned(&self) -> Result<Option<bool>> {
        let FisherStorage::MatrixFree(matrix_free) = &self.storage else { return Ok(None) };
        matrix_free.is_preconditioned(&self.backend)
    }

    /// Allocates the preconditioner of a resumed run. `is_used` is the saved result of `is_preconditioned`.
    pub fn restore_preconditioner(&mut self, is_used: Option<bool>) -> Result<()> {
        let FisherStorage::MatrixFree(matrix_free) = &mut self.storage else { return Ok(()) };
        matrix_free.restore_preconditioner(&self.backend, &self.blocks, is_used)
    }

    /// Fails if `batch` would exceed the memory limit, after `previous_row_count` accumulated rows.
    fn check_batch_memory(&self, batch: &dyn Batch<B>, previous_row_count: usize) -> Result<()> {
        let sample_count = match self.settings.structure {
            Structure::SampleSpace => {
                (previous_row_count + batch.row_count()) * batch.count_backward_passes(self.settings.kind)?
            }
            _ => batch.row_count(),
        };
        self.settings.check_memory(&self.blocks, sample_count, self.backend.entry_bytes())
    }

    /// Averages `batches` into a stored approximation of `row_count` rows, and adds their rows to `row_count`.
    pub(super) fn accumulate_batches(&mut self, batches: &mut dyn Batches<B>, row_count: &mut usize) -> Result<()> {
        let (backend, kind, mut previous_row_count) = (self.backend.clone(), self.settings.kind, *row_count);
        self.factorized_damping = None;
        accumulate_batches(&backend, batches, &self.blocks.clone(), row_count, |batch, weight| {
            self.check_batch_memory(batch, previous_row_count)?;
            previous_row_count += batch.row_count();
            self.require_stored("take single batches")?.1.update_statistics(&backend, batch, kind, weight)
        })
    }

    /// Factorizes F + damping·I exactly, unless that factorization is cached.
    pub(super) fn factorize(&mut self, batches: &mut dyn Batches<B>, damping: f64) -> Result<()> {
        check_damping(damping)?;
        if self.factorized_damping == Some(damping) {
            return Ok(());
        }
        self.factorized_damping = None;
        match &mut self.storage {
            FisherStorage::Stored(approximation) => {
                if self.backend.read([approximation.factorize(&self.backend, damping)?])? != [0.0] {
                    return Err(Error::Singular { damping });
                }
            }
            FisherStorage::MatrixFree(matrix_free) => {
                matrix_free.prepare_solve(&self.backend, batches, &self.blocks, damping)?
            }
            FisherStorage::Whitening(_) => unreachable!("{WHITENING_IS_NO_FISHER}"),
        }
        self.factorized_damping = Some(damping);
        Ok(())
    }

    /// Updates the preconditioner for a training step, and returns the status. `weight` and `should_refactorize` are as
    /// in [`UpdateRequest`].
    pub fn update_preconditioner(
        &mut self,
        batch: &mut dyn Batch<B>,
        (weight, should_refactorize): (Option<B::Scalar>, bool),
        damping: f64,
    ) -> Result<B::Scalar> {
        self.check_batch_memory(batch, 0)?;
        let request = UpdateRequest {
            weight,
            should_refactorize,
            damping,
            is_new_damping: self.factorized_damping.take() != Some(damping),
        };
        match &mut self.storage {
            FisherStorage::Stored(approximation) => {
                if let Some(status) =
                    approximation.update_preconditioner(&self.backend, batch, self.settings.kind, request)?
                {
                    self.status = status;
                }
            }
            FisherStorage::MatrixFree(matrix_free) => {
                matrix_free.update_preconditioner(&self.backend, batch, &self.blocks, request)?
            }
            FisherStorage::Whitening(whitening) => {
                let weight = request.weight.map(|weight| self.backend.read([weight])).transpose()?;
                whitening.begin_solve(batch.row_count(), damping, weight.map(|[weight]| weight))
            }
        }
        self.factorized_damping = Some(damping);
        Ok(self.status.clone())
    }

    /// out ← Fv. Only the matrix-free structure uses the batches.
    pub(super) fn multiply(
        &mut self,
        batches: &mut dyn Batches<B>,
        v: &[B::Matrix],
        out: &mut [B::Matrix],
    ) -> Result<()> {
        match &mut self.storage {
            FisherStorage::Stored(approximation) => approximation.multiply(&self.backend, v, out),
            FisherStorage::MatrixFree(matrix_free) => matrix_free.multiply(&self.backend, batches, v, out),
            FisherStorage::Whitening(_) => unreachable!("{WHITENING_IS_NO_FISHER}"),
        }
    }

    /// out ← (F + λI)⁻¹v, with the last factorization or preconditioner update.
    pub fn solve(
        &mut self,
        batches: &mut dyn Batches<B>,
        v: &[B::Matrix],
        out: &mut [B::Matrix],
    ) -> Result<Option<Convergence>> {
        match &mut self.storage {
            FisherStorage::Stored(approximation) => approximation.solve(&self.backend, v, out).map(|()| None),
            FisherStorage::MatrixFree(matrix_free) => matrix_free.solve(&self.backend, batches, v, out).map(Some),
            FisherStorage::Whitening(whitening) => whitening.solve(&self.backend, v, out).map(|()| None),
        }
    }
}
