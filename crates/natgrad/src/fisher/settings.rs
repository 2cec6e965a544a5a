//! The choice of Fisher structure and its options, and the memory that it needs.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use super::FactorPartition;
use crate::defaults::fisher::{CONJUGATE_GRADIENT, KRONECKER};
use crate::linalg::Block;
use crate::objective::Kind;
use crate::{Error, Result};

/// How the Fisher is represented. The first three variants are the full matrix, and the others approximate it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantArray, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Structure {
    /// Every entry.
    Dense,
    /// The per-sample gradients, solved by the Woodbury identity. A sample is one row in one backward pass.
    SampleSpace,
    /// Only the batches: each Fisher-vector product is a pass over them. Solves by preconditioned conjugate gradient.
    MatrixFree,
    /// The block-diagonal Fisher: every entry within each block of parameters, and none between blocks.
    Block,
    /// K-FAC with eigenvalue correction: for each block, the exact diagonal in the Kronecker-factored eigenbasis.
    /// See George et al. (2018), arXiv:1806.03884.
    Ekfac,
    /// For each block, A ⊗ G: the Kronecker product of the activation covariance and the pre-activation gradient
    /// covariance. See Martens and Grosse (2015), arXiv:1503.05671.
    Kfac,
    /// The diagonal.
    Diagonal,
    /// The identity, independent of the data. It gives plain gradient descent.
    Identity,
    /// [Kronecker whitening](crate::whitening): the inverse square root of a Kronecker product that is estimated from
    /// the gradients of successive steps. A [`Fisher`](super::Fisher) has no such gradients, and holds K-FAC instead.
    Whitening,
}

impl Structure {
    /// Whether it is a block-diagonal approximation of the Fisher.
    pub(crate) fn is_block_diagonal(self) -> bool {
        matches!(self, Self::Block | Self::Ekfac | Self::Kfac | Self::Diagonal)
    }
}

/// How a Fisher is computed and stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The representation.
    pub structure: Structure,
    /// The Fisher type: exact, Monte Carlo or empirical.
    #[doc(alias = "fisher_type")]
    pub kind: Kind,
    /// The memory limit in bytes.
    pub memory_limit: usize,
    /// The maximum dimension of a full Kronecker factor. A larger one stores only its diagonal.
    #[doc(alias = "max_factor_dim")]
    pub widest_factor: usize,
    /// In training, K-FAC damps each factor by at least this fraction of its mean eigenvalue.
    #[serde(rename = "least_factor_damping")]
    pub min_relative_damping: f64,
    /// Whether the last block's G stores only its diagonal, which is exact if the likelihood's H is diagonal.
    pub independent_outputs: bool,
    /// Whether the dense and block structures store a triangular R with F = RᵀR, accumulated by QR. That is slower,
    /// but does not square the condition number. It cannot be averaged over workers.
    pub triangular_root: bool,
    /// The relative residual at which conjugate gradient stops. `None` means √ε, for machine epsilon ε.
    pub tolerance: Option<f64>,
    /// The maximum number of conjugate gradient iterations.
    #[doc(alias = "max_iterations")]
    pub iterations: usize,
}

impl Settings {
    /// The default settings: a memory limit of 2 GB, factors up to dimension 2,048, and at most 1,000 iterations.
    pub fn new(structure: Structure, kind: Kind) -> Self {
        Self {
            structure,
            kind,
            memory_limit: crate::limits::DEFAULT_MEMORY_BYTES,
            widest_factor: KRONECKER.max_factor_dim,
            min_relative_damping: 0.0,
            independent_outputs: false,
            triangular_root: false,
            tolerance: None,
            iterations: CONJUGATE_GRADIENT.max_iterations,
        }
    }

    /// Fails if a numeric setting is out of range.
    pub(super) fn validate(&self) -> Result<()> {
        if self.iterations == 0 {
            return Err(Error::Setting("conjugate gradient's `iterations` must be >= 1, got 0".into()));
        }
        if let Some(tolerance) = self.tolerance.filter(|tolerance| !(0.0..1.0).contains(tolerance)) {
            return Err(Error::Setting(format!(
                "conjugate gradient's `tolerance` must be >= 0 and < 1, got {tolerance}"
            )));
        }
        let damping = self.min_relative_damping;
        if !(0.0..f64::INFINITY).contains(&damping) {
            return Err(Error::Setting(format!("`min_relative_damping` must be finite and >= 0, got {damping}")));
        }
        Ok(())
    }

    /// The partitions of each block's A and G.
    pub(super) fn partition_factors(&self, blocks: &[Block]) -> Vec<[FactorPartition; 2]> {
        let partition_block = |block: &Block| {
            [block.rows, block.columns].map(|dim| FactorPartition::from_max_dim(self.widest_factor, dim))
        };
        let mut partitions = Vec::from_iter(blocks.iter().map(partition_block));
        if let Some([_, g]) = partitions.last_mut().filter(|_| self.independent_outputs) {
            *g = FactorPartition::Diagonal;
        }
        partitions
    }

    /// Estimates the number of entries needed to store and factorize the Fisher, as a float so that it cannot overflow.
    /// `sample_count` is the batch size, but for sample space it is the total rows times the backward passes.
    pub fn entries(&self, blocks: &[Block], sample_count: usize) -> f64 {
        let sum_over_blocks = |term: &dyn Fn(f64, f64) -> f64| {
            blocks.iter().map(|block| term(block.rows as f64, block.columns as f64)).sum()
        };
        let count_factor_entries = |dim: f64| if dim > self.widest_factor as f64 { dim } else { dim * dim };
        let (sample_count, size): (f64, f64) = (sample_count as f64, sum_over_blocks(&|rows, columns| rows * columns));
        let layer_io_entries = sample_count * sum_over_blocks(&|rows, columns| rows + columns);
        let factor_entries =
            4.0 * sum_over_blocks(&|rows, columns| count_factor_entries(rows) + count_factor_entries(columns));
        match self.structure {
            Structure::Dense => size * (2.0 * size + sample_count),
            Structure::SampleSpace => sample_count * sample_count + 3.0 * layer_io_entries,
            Structure::MatrixFree => factor_entries + 6.0 * size,
            Structure::Block => {
                sum_over_blocks(&|rows, columns| rows * columns * (2.0 * rows * columns + sample_count))
            }
            Structure::Ekfac => factor_entries + 5.0 * size + 2.0 * layer_io_entries,
            Structure::Kfac | Structure::Whitening => factor_entries + 6.0 * size,
            Structure::Diagonal => 5.0 * size + layer_io_entries,
            Structure::Identity => 5.0 * size,
        }
    }

    /// A lower bound on the number of entries in a saved Fisher with these settings.
    pub(super) fn min_saved_entry_count(&self, blocks: &[Block]) -> f64 {
        let sizes = || blocks.iter().map(|block| block.rows as f64 * block.columns as f64);
        let dims = blocks.iter().flat_map(|block| [block.rows as f64, block.columns as f64]);
        let partitions = self.partition_factors(blocks).into_iter().flatten();
        let factor_entries = dims
            .clone()
            .zip(partitions)
            .map(|(dim, partition)| if partition == FactorPartition::Diagonal { dim } else { dim * dim });
        match self.structure {
            Structure::Dense => sizes().sum::<f64>().powi(2),
            Structure::Block => sizes().map(|size| size * size).sum(),
            Structure::SampleSpace | Structure::MatrixFree => dims.sum(),
            Structure::Kfac | Structure::Whitening => factor_entries.sum(),
            Structure::Ekfac => sizes().sum::<f64>().max(factor_entries.sum::<f64>() / 3.0),
            Structure::Diagonal | Structure::Identity => sizes().sum(),
        }
    }

    /// Names the most accurate cheaper structure that `fits`, as a list item for an error message, such as
    /// "the kfac structure, ". It is empty if none fits.
    pub(crate) fn suggest_cheaper_structure(&self, fits: impl Fn(Structure) -> bool) -> String {
        let cheaper = [Structure::Block, Structure::Kfac, Structure::Diagonal];
        let suggestion = cheaper.into_iter().find(|&structure| structure != self.structure && fits(structure));
        suggestion.map(|structure| format!("the {structure} structure, ")).unwrap_or_default()
    }

    pub(super) fn check_memory(&self, blocks: &[Block], sample_count: usize, entry_bytes: usize) -> Result<()> {
        let estimate_bytes = |structure| Self { structure, ..*self }.entries(blocks, sample_count) * entry_bytes as f64;
        let fits = |structure| estimate_bytes(structure) <= self.memory_limit as f64;
        if fits(self.structure) {
            return Ok(());
        }
        let parameter_count = blocks.iter().map(Block::parameter_count).fold(0, usize::saturating_add);
        let row_advice = if sample_count > 0 { "fewer rows, " } else { "" };
        Err(Error::Memory(format!(
            "the {} Fisher of {parameter_count} parameters needs {:.1} MB, and the memory limit is {:.1} MB: \
             try {}{row_advice}fewer parameters or a higher limit",
            self.structure,
            estimate_bytes(self.structure) / 1e6,
            self.memory_limit as f64 / 1e6,
            self.suggest_cheaper_structure(fits),
        )))
    }
}
