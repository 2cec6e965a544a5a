//! The size of each block's steps, from its initial weights.
//!
//! A step is a fraction of a random initialization, which holds nothing worth keeping. Trained weights get far smaller
//! steps. They are recognized by their rows, which are correlated where random ones are not.

use faer::Accum;
use serde::{Deserialize, Serialize};

use super::plan::Shape;
use crate::Matrix;
use crate::defaults::whitening::WEIGHT_SCALE;
use crate::linalg::backend::dense::matmul_sequential;

/// What the initial weights of a block show.
#[derive(Clone, Copy, Debug)]
pub struct WeightStatistics {
    shape: Shape,
    root_mean_square: f64,
    /// The mean squared cosine between rows, as a multiple of that of independent entries, minus 1.
    excess_correlation: f64,
    /// The excess that chance may cause.
    correlation_threshold: f64,
}

/// The distance between the rows that [`WeightStatistics::from_rows`] needs.
pub fn compute_row_stride(shape: Shape) -> usize {
    shape.dims[0].div_ceil(WEIGHT_SCALE.max_sampled_row_count)
}

impl WeightStatistics {
    /// The statistics of a block, from every [`compute_row_stride`]th row.
    pub fn from_rows(shape: Shape, mut rows: Matrix<f64>) -> Self {
        let entry_count = rows.as_slice().len() as f64;
        let root_mean_square = (rows.as_slice().iter().map(|x| x * x).sum::<f64>() / entry_count).sqrt();
        let mean = rows.as_slice().iter().sum::<f64>() / entry_count;
        // Each row becomes a unit vector, so that an initialization with a scale for each row still counts as random.
        let mut row_count = 0.0;
        for index in 0..rows.rows() {
            let row = rows.row_mut(index);
            let is_constant = row.iter().all(|&x| x == row[0]);
            let norm = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>().sqrt();
            row.iter_mut().for_each(|x| *x = if is_constant { 0.0 } else { (*x - mean) / norm });
            row_count += f64::from(!is_constant);
        }
        let mut cosines = Matrix::zeros(rows.rows(), rows.rows());
        matmul_sequential(cosines.view_mut(), Accum::Replace, rows.view(), rows.view().transpose());
        let pair_count = row_count * (row_count - 1.0);
        let off_diagonal_sum = cosines.as_slice().iter().map(|x| x * x).sum::<f64>() - row_count;
        let excess_correlation = off_diagonal_sum / pair_count * rows.columns() as f64 - 1.0;
        Self {
            shape,
            root_mean_square,
            excess_correlation: if excess_correlation.is_finite() { excess_correlation } else { 0.0 },
            // Each squared cosine is a chi-squared variable of one degree of freedom.
            correlation_threshold: WEIGHT_SCALE.correlation_z_score * 2.0 / pair_count.max(1.0).sqrt(),
        }
    }

    fn is_matrix(&self) -> bool {
        self.shape.dims[0] > 1
    }

    /// The RMS of a standard initialization of this matrix.
    fn compute_nominal_rms(&self) -> f64 {
        let [rows, columns] = self.shape.dims;
        WEIGHT_SCALE.nominal_matrix_scale / (rows.max(columns) as f64).sqrt()
    }

    /// From 0 for a random matrix to 1 for a trained one. An orthogonal matrix has a negative excess, which is evidence
    /// of training only in a trained model.
    fn estimate_trained_degree(&self, model_fraction: f64) -> f64 {
        let excess = self.excess_correlation;
        let compute_degree = |excess: f64, full: f64| ((excess - self.correlation_threshold) / full).clamp(0.0, 1.0);
        compute_degree(excess, WEIGHT_SCALE.trained_correlation)
            .max(model_fraction * compute_degree(excess.abs(), WEIGHT_SCALE.trained_correlation_in_trained_model))
    }

    /// The weight scale of this block, in a model with the statistics `model`.
    pub fn compute_scale(&self, model: &ModelStatistics) -> WeightScale {
        let (initial, max, trained, degree) = if self.is_matrix() {
            let [rows, columns] = self.shape.dims.map(|dim| dim as f64);
            let nominal = self.compute_nominal_rms();
            let (size, max) = (self.root_mean_square, self.root_mean_square.max(nominal));
            let bounded_size = if size > 0.0 { size.max(WEIGHT_SCALE.min_scale_fraction * nominal) } else { nominal };
            let initial = bounded_size.min(max * model.initialization_factor);
            let trained = WEIGHT_SCALE.trained_matrix_scale / rows.min(columns);
            (initial, max, trained, self.estimate_trained_degree(model.trained_fraction))
        } else {
            let nominal = WEIGHT_SCALE.vector_scale;
            (nominal * model.initialization_factor, nominal, WEIGHT_SCALE.trained_vector_scale, model.trained_fraction)
        };
        let adjust = |random: f64| model.depth_factor * random * (trained / random).min(1.0).powf(degree);
        WeightScale { current: adjust(initial), min: adjust(initial), max: adjust(max) }
    }
}

/// What the initial weights of a whole model show.
#[derive(Clone, Copy, Debug)]
pub struct ModelStatistics {
    /// The fraction of the entries of its matrices that are trained already.
    pub trained_fraction: f64,
    /// The size of its matrices as a fraction of the nominal one, and at most 1. A small initialization shows that the
    /// model is sensitive to its parameters, as one with sinusoidal activations is.
    initialization_factor: f64,
    /// The changes of all matrices add up in the outputs, so a deeper model gets shorter steps.
    depth_factor: f64,
}

impl ModelStatistics {
    /// The statistics of a model whose optimizer updates `updated` and not `frozen`.
    pub fn new(updated: &[WeightStatistics], frozen: &[WeightStatistics]) -> Self {
        let (mut total_count, mut trained_count, mut relative_size) = (0.0, 0.0, 0.0);
        // A pretrained embedding table, however large, says nothing about the layers that follow it.
        let is_evidence = |block: &&WeightStatistics| {
            block.is_matrix() && !block.shape.is_lookup_table && block.root_mean_square > 0.0
        };
        for block in updated.iter().chain(frozen).filter(is_evidence) {
            let entry_count = block.shape.count_entries() as f64;
            total_count += entry_count;
            trained_count += entry_count * block.estimate_trained_degree(0.0);
            relative_size += entry_count * f64::min(block.root_mean_square / block.compute_nominal_rms(), 1.0);
        }
        let matrix_count = updated.iter().filter(|block| block.is_matrix()).count() as f64;
        Self {
            trained_fraction: trained_count / f64::max(total_count, 1.0),
            initialization_factor: if total_count > 0.0 {
                WEIGHT_SCALE.min_scale_fraction.max(relative_size / total_count)
            } else {
                1.0
            },
            depth_factor: (1.0 + matrix_count / WEIGHT_SCALE.matrix_count_scale).sqrt().recip(),
        }
    }
}

/// The RMS of a block's step at a relative step size of 1. An unusually small initialization starts at its own scale,
/// and grows towards the nominal one while its gradients are consistent. The serialized names are part of the file
/// formats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightScale {
    pub(super) current: f64,
    min: f64,
    max: f64,
}

impl WeightScale {
    /// `cosine` is that of the block's whitened gradient and momentum.
    pub(super) fn adapt(&mut self, cosine: f64) {
        self.current = (self.current * (WEIGHT_SCALE.adaptation_rate * cosine).exp()).min(self.max).max(self.min);
    }
}
