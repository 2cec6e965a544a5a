//! The `Backend` trait: the optimizer and the Fisher give the same results on the CPU and on an opaque backend.

use std::sync::atomic::Ordering::Relaxed;

use natgrad::backend::{Backend, Cpu};
use natgrad::fisher::{Kind, Settings, Structure};
use natgrad::linalg::Block;
use natgrad::model::Activation;
use natgrad::objective::{Batch, EvaluationScope, LayerIo, Probe, Trial};
use natgrad::optimizer::Outcome;
use natgrad::{Fisher, Matrix, Result, Rule};
use strum::VariantArray;

use crate::fixtures::*;
use crate::opaque::{OpaqueBackend, OpaqueMatrix, OpaqueScalar};
use crate::steps::{create_auto_optimizer, list_structures_and_families};

/// Adapts an objective in host memory to the opaque backend.
struct RemoteObjective<'a> {
    batch: RemoteBatch<'a>,
    gradient: Vec<OpaqueMatrix>,
}

struct RemoteBatch<'a> {
    local: &'a mut dyn Probe<Cpu<f64>>,
    blocks: Vec<Block>,
    row_count: usize,
    exact_pass_count: usize,
    layer_io: Vec<[OpaqueMatrix; 2]>,
}

impl<'a> RemoteObjective<'a> {
    fn new(local: &'a mut dyn Probe<Cpu<f64>>) -> Self {
        let (batch, gradient) = local.batch_and_gradient();
        let (row_count, exact_pass_count, gradient) =
            (batch.row_count(), batch.count_backward_passes(Kind::Exact).unwrap(), upload_blocks(gradient));
        let blocks = batch.blocks().to_vec();
        Self { batch: RemoteBatch { local, blocks, row_count, exact_pass_count, layer_io: Vec::new() }, gradient }
    }
}

fn upload_blocks(blocks: &[Matrix<f64>]) -> Vec<OpaqueMatrix> {
    blocks.iter().map(OpaqueMatrix::upload).collect()
}

fn download_blocks(blocks: &[OpaqueMatrix]) -> Vec<Matrix<f64>> {
    blocks.iter().map(OpaqueMatrix::download).collect()
}

impl Batch<OpaqueBackend> for RemoteBatch<'_> {
    fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    fn row_count(&self) -> usize {
        self.row_count
    }

    fn check_finite(&self, _: Kind) -> Result<OpaqueScalar> {
        Ok(f64::from(self.local.loss().is_finite()).into())
    }

    fn count_backward_passes(&self, kind: Kind) -> Result<usize> {
        Ok(if kind == Kind::Exact { self.exact_pass_count } else { 1 })
    }

    fn backpropagate(&mut self, kind: Kind, pass: usize) -> Result<()> {
        let local = self.local.batch_and_gradient().0;
        local.backpropagate(kind, pass)?;
        let layers = (0..).map_while(|block| local.get_layer_io(block, 0));
        self.layer_io =
            layers.map(|layer| [layer.activations, layer.output_gradients].map(OpaqueMatrix::upload)).collect();
        Ok(())
    }

    fn get_layer_io(&self, block: usize, index: usize) -> Option<LayerIo<'_, OpaqueMatrix>> {
        let [activations, output_gradients] = self.layer_io.get(block).filter(|_| index == 0)?;
        Some(LayerIo { activations, output_gradients, position_count: 1 })
    }

    fn multiply_fisher(&mut self, kind: Kind, v: &[OpaqueMatrix], out: &mut [OpaqueMatrix]) -> Result<()> {
        let mut product = download_blocks(v);
        self.local.batch_and_gradient().0.multiply_fisher(kind, &download_blocks(v), &mut product)?;
        out.clone_from_slice(&upload_blocks(&product));
        Ok(())
    }
}

impl Probe<OpaqueBackend> for RemoteObjective<'_> {
    fn batch_and_gradient(&mut self) -> (&mut dyn Batch<OpaqueBackend>, &[OpaqueMatrix]) {
        (&mut self.batch, &self.gradient)
    }

    fn variable_count(&self) -> usize {
        self.batch.local.variable_count()
    }

    fn loss(&self) -> OpaqueScalar {
        self.batch.local.loss().into()
    }

    fn gradient(&self) -> &[OpaqueMatrix] {
        &self.gradient
    }

    fn compute_curvature(&mut self, direction: &[OpaqueMatrix], scope: EvaluationScope) -> Result<OpaqueScalar> {
        Ok(self.batch.local.compute_curvature(&download_blocks(direction), scope)?.into())
    }

    fn try_step(
        &mut self,
        decay_factor: f64,
        step_size: OpaqueScalar,
        direction: &[OpaqueMatrix],
        scope: EvaluationScope,
    ) -> Result<Trial<OpaqueScalar>> {
        let Trial { loss_change, kl } =
            self.batch.local.try_step(decay_factor, step_size.download(), &download_blocks(direction), scope)?;
        Ok(Trial { loss_change: loss_change.into(), kl: kl.into() })
    }

    fn accept_step(&mut self) -> Result<()> {
        self.batch.local.accept_step()
    }
}

#[test]
fn opaque_backend_matches_cpu_steps_with_one_read_per_step() {
    for (structure, family) in list_structures_and_families().filter(|pair| pair.0 != Structure::Whitening) {
        let (problem, opaque) =
            (Problem::new(family, &[4, 7, 5, 3], Activation::Tanh, 60, 0), OpaqueBackend::default());
        let (mut local_objective, mut remote_objective) = (problem.create_objective(), problem.create_objective());
        let mut local = create_auto_optimizer(Cpu::default(), local_objective.blocks(), structure);
        let mut remote = create_auto_optimizer(opaque.clone(), local_objective.blocks(), structure);
        [local.rule, remote.rule] = [Rule { rate: 0.5, ..local.rule }; 2];
        for (step, rows) in problem.rows.chunks(20).cycle().take(12).enumerate() {
            local_objective.load(rows).unwrap();
            remote_objective.load(rows).unwrap();
            local.step(&mut local_objective).unwrap();
            let outcome = remote.step(&mut RemoteObjective::new(&mut remote_objective)).unwrap().outcome;
            assert!(step > 0 || outcome == Outcome::Accepted);
            assert!(structure == Structure::MatrixFree || opaque.read_count.load(Relaxed) == step + 1);
        }
        assert_close(
            &flatten_blocks(remote_objective.parameters()),
            &flatten_blocks(local_objective.parameters()),
            1e-5,
        );
    }
}

#[test]
fn opaque_backend_matches_cpu_fisher() {
    let problem = Problem::new(0, &[4, 5, 3], Activation::Tanh, 12, 0);
    for &structure in
        Structure::VARIANTS.iter().filter(|structure| !matches!(structure, Structure::Ekfac | Structure::MatrixFree))
    {
        let mut objective = problem.create_objective();
        let (mut local, v) = (accumulate_fisher(&mut objective, structure, Kind::Exact), objective.gradient().to_vec());
        let settings = Settings::new(structure, Kind::Exact);
        let mut remote = Fisher::new(OpaqueBackend::default(), objective.blocks(), settings).unwrap();
        remote.accumulate_batch(&mut RemoteObjective::new(&mut objective).batch).unwrap();
        assert_close(remote.to_dense().unwrap().download().as_slice(), local.to_dense().unwrap().as_slice(), 1e-12);
        let solution = download_blocks(&remote.solve(&upload_blocks(&v), 0.1).unwrap());
        assert_close(&flatten_blocks(&solution), &flatten_blocks(&local.solve(&v, 0.1).unwrap()), 1e-10);
        assert_close(&[remote.trace().unwrap()], &[local.trace().unwrap()], 1e-12);
        assert_close(&[remote.log_determinant(0.1).unwrap()], &[local.log_determinant(0.1).unwrap()], 1e-10);
    }
}

#[test]
fn backend_failure_leaves_parameters_unchanged() {
    let (problem, opaque) = (Problem::new(0, &[4, 5, 3], Activation::Tanh, 10, 0), OpaqueBackend::default());
    let mut objective = problem.create_objective();
    let mut remote = create_auto_optimizer(opaque.clone(), objective.blocks(), Structure::Kfac);
    opaque.should_fail.store(true, Relaxed);
    assert_eq!(remote.step(&mut RemoteObjective::new(&mut objective)).unwrap_err().to_string(), "the device is lost");
    assert_eq!(objective.parameters(), problem.parameters);
}

#[test]
fn cholesky_of_indefinite_matrix_returns_failure_status() {
    let mut indefinite = Matrix::from_fn(2, 2, |i, j| if i == j { 1.0 } else { 2.0 });
    assert_eq!(Cpu::<f64>::default().cholesky(&mut indefinite, &0.5).unwrap(), 1.0);
}
