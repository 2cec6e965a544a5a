//! The core's [`Batch`] and [`Probe`], implemented by the Python classes of the same names.

use natgrad::Result;
use natgrad::fisher::Kind;
use natgrad::linalg::Block;
use natgrad::objective::{Batch, Batches, EvaluationScope, LayerIo, Probe, Trial};
use pyo3::prelude::*;

use super::backend::{Tensor, TorchBackend};
use super::call_python;
use super::scalar::TorchScalar;

pub struct PythonBatch<'a> {
    pub backend: &'a TorchBackend,
    pub blocks: &'a [Block],
    pub batch: Py<PyAny>,
    pub row_count: usize,
    /// Each block's activations, output gradients and position count, if the last backward pass reached it.
    pub layer_io: Vec<Option<(Tensor, Tensor, usize)>>,
}

impl Batch<TorchBackend> for PythonBatch<'_> {
    fn blocks(&self) -> &[Block] {
        self.blocks
    }

    fn row_count(&self) -> usize {
        self.row_count
    }

    fn check_finite(&self, _: Kind) -> Result<TorchScalar> {
        call_python(|py| self.batch.bind(py).call_method0("check_finite").map(TorchScalar::from_python))
    }

    fn count_backward_passes(&self, kind: Kind) -> Result<usize> {
        call_python(|py| self.batch.call_method1(py, "count_passes", (kind.to_string(),))?.extract(py))
    }

    fn backpropagate(&mut self, kind: Kind, pass: usize) -> Result<()> {
        self.layer_io.clear();
        call_python(|py| {
            for item in self.batch.bind(py).call_method1("propagate", (kind.to_string(), pass))?.try_iter()? {
                self.layer_io.push(match item?.extract()? {
                    Some((activations, output_gradients, position_count)) => Some((
                        Tensor::from_python(activations)?,
                        Tensor::from_python(output_gradients)?,
                        position_count,
                    )),
                    None => None,
                });
            }
            Ok(())
        })
    }

    fn get_layer_io(&self, block: usize, index: usize) -> Option<LayerIo<'_, Tensor>> {
        let (activations, output_gradients, position_count) =
            self.layer_io.get(block)?.as_ref().filter(|_| index == 0)?;
        Some(LayerIo { activations, output_gradients, position_count: *position_count })
    }

    fn uses_block(&self, block: usize) -> bool {
        self.get_layer_io(block, 0).is_some()
    }

    fn multiply_fisher(&mut self, kind: Kind, v: &[Tensor], out: &mut [Tensor]) -> Result<()> {
        let arguments = (kind.to_string(), self.backend.to_arguments(v));
        let products =
            call_python(|py| Tensor::from_iterable(&self.batch.bind(py).call_method1("multiply", arguments)?))?;
        out.iter_mut().zip(products).for_each(|(out, product)| *out = product);
        Ok(())
    }

    fn average(&mut self, statistic: &mut Tensor) -> Result<()> {
        let argument = (self.backend.to_argument(statistic),);
        call_python(|py| Tensor::from_python(self.batch.bind(py).call_method1("average", argument)?))
            .map(|mean| *statistic = mean)
    }
}

/// A Python iterable of batches.
pub struct PythonBatches {
    pub backend: TorchBackend,
    pub blocks: Vec<Block>,
    pub batches: Py<PyAny>,
}

impl Batches<TorchBackend> for PythonBatches {
    fn for_each_batch(&mut self, visit: &mut dyn FnMut(&mut dyn Batch<TorchBackend>) -> Result<()>) -> Result<()> {
        let Self { backend, blocks, batches } = &*self;
        call_python(|py| {
            for batch in batches.bind(py).try_iter()? {
                let batch = batch?;
                let row_count = batch.getattr("rows")?.extract()?;
                let result =
                    visit(&mut PythonBatch { backend, blocks, batch: batch.unbind(), row_count, layer_io: Vec::new() });
                if result.is_err() {
                    return Ok(result);
                }
            }
            Ok(Ok(()))
        })?
    }
}

/// Python applies each parameter group's weight decay itself, so the core's decay factor is ignored.
pub struct PythonProbe<'a> {
    pub batch: PythonBatch<'a>,
    pub probe: Py<PyAny>,
    pub gradient: Vec<Tensor>,
    pub loss: f64,
}

impl Probe<TorchBackend> for PythonProbe<'_> {
    fn batch_and_gradient(&mut self) -> (&mut dyn Batch<TorchBackend>, &[Tensor]) {
        (&mut self.batch, &self.gradient)
    }

    /// Python has already divided the loss by the variable count.
    fn variable_count(&self) -> usize {
        1
    }

    fn loss(&self) -> TorchScalar {
        self.loss.into()
    }

    fn gradient(&self) -> &[Tensor] {
        &self.gradient
    }

    fn block_lengths(&mut self, norms: &mut [TorchScalar]) -> Result<()> {
        call_python(|py| {
            for (norm, value) in
                norms.iter_mut().zip(self.probe.bind(py).call_method0("compute_block_norms")?.try_iter()?)
            {
                *norm = TorchScalar::from_python(value?);
            }
            Ok(())
        })
    }

    fn compute_curvature(&mut self, direction: &[Tensor], scope: EvaluationScope) -> Result<TorchScalar> {
        let arguments = (self.batch.backend.to_arguments(direction), scope == EvaluationScope::FullBatch);
        call_python(|py| self.probe.bind(py).call_method1("compute_curvature", arguments).map(TorchScalar::from_python))
    }

    fn try_step(
        &mut self,
        decay_factor: f64,
        step_size: TorchScalar,
        direction: &[Tensor],
        _: EvaluationScope,
    ) -> Result<Trial<TorchScalar>> {
        self.propose_step(decay_factor, step_size, direction)?;
        call_python(|py| {
            let (loss_change, kl) = self.probe.bind(py).call_method0("try_step")?.extract()?;
            Ok(Trial { loss_change: TorchScalar::from_python(loss_change), kl: TorchScalar::from_python(kl) })
        })
    }

    fn propose_step(&mut self, _: f64, step_size: TorchScalar, direction: &[Tensor]) -> Result<()> {
        let arguments = (&step_size, self.batch.backend.to_arguments(direction));
        call_python(|py| self.probe.call_method1(py, "propose_step", arguments).map(drop))
    }

    fn accept_step(&mut self) -> Result<()> {
        call_python(|py| self.probe.call_method0(py, "accept_step").map(drop))
    }
}
