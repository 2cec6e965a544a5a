//! The natural-gradient direction u = (F + λI)⁻¹g, which every step-size rule starts from.

use super::config::Rule;
use super::curvature_schedule::{CurvatureUpdate, Renewal};
use super::layerwise_normalization::normalize_layerwise;
use super::quadratic_model::QuadraticModel;
use super::workspace::Workspace;
use crate::Result;
use crate::fisher::{Convergence, Structure};
use crate::linalg::backend::blocks::dot;
use crate::linalg::backend::{Backend, Scalar};
use crate::objective::{EvaluationScope, Probe};

/// The scalars that describe a direction. The vector itself is in [`Workspace::direction`].
pub(super) struct DirectionInfo<S> {
    pub model: QuadraticModel<S>,
    /// 0 if the linear solve succeeded.
    pub status: S,
    pub damping: f64,
    pub convergence: Option<Convergence>,
}

/// Updates the curvature estimate as scheduled, and computes the direction.
/// It measures uᵀFu on the rows of `curvature_scope`, unless that is `None`.
pub(super) fn compute_direction<B: Backend>(
    workspace: &mut Workspace<B>,
    rule: &Rule,
    probe: &mut dyn Probe<B>,
    curvature_scope: Option<EvaluationScope>,
) -> Result<DirectionInfo<B::Scalar>> {
    // Whitening has a schedule of its own, and needs every gradient.
    let is_whitening = workspace.curvature_state.settings.structure == Structure::Whitening;
    let renewal = if is_whitening { Renewal::Fresh } else { rule.renewal };
    let curvature_update = renewal.get_curvature_update(workspace.step_count, rule.curvature_ema_weight);
    solve_for_direction(workspace, rule, probe, curvature_update, curvature_scope)
}

/// Computes the direction again within a step, at the current damping and with the same curvature estimate.
pub(super) fn recompute_direction<B: Backend>(
    workspace: &mut Workspace<B>,
    rule: &Rule,
    probe: &mut dyn Probe<B>,
    curvature_scope: Option<EvaluationScope>,
) -> Result<DirectionInfo<B::Scalar>> {
    solve_for_direction(workspace, rule, probe, CurvatureUpdate::default(), curvature_scope)
}

fn solve_for_direction<B: Backend>(
    workspace: &mut Workspace<B>,
    rule: &Rule,
    probe: &mut dyn Probe<B>,
    curvature_update: CurvatureUpdate,
    curvature_scope: Option<EvaluationScope>,
) -> Result<DirectionInfo<B::Scalar>> {
    let damping = workspace.compute_damping(rule.damping);
    let Workspace { curvature_state, direction, velocity, block_scalars, .. } = workspace;
    // A batch whose loss is not finite gets a weight of 0.
    let batch_weight = curvature_update.batch_weight.map(|weight| probe.loss().finite_indicator() * weight.into());
    let (batch, gradient) = probe.batch_and_gradient();
    let mut status =
        curvature_state.update_preconditioner(batch, (batch_weight, curvature_update.is_inverse_due), damping)?;

    let right_hand_side = velocity.build_right_hand_side(&curvature_state.backend, rule.momentum, gradient, damping)?;
    let convergence = curvature_state.solve(&mut { batch }, right_hand_side, direction)?;
    // A failure before the first iteration leaves no direction. A nonzero status reports it as a singular Fisher.
    if let Some(Convergence { converged: false, iterations: 0, .. }) = convergence {
        status = 1.0.into();
    }
    if rule.balanced && curvature_state.settings.structure.is_block_diagonal() {
        normalize_layerwise(&curvature_state.backend, direction, probe.gradient(), block_scalars)?;
    }

    let slope = dot(&curvature_state.backend, probe.gradient(), direction)?;
    let curvature = curvature_scope.map_or(Ok(1.0.into()), |scope| probe.compute_curvature(direction, scope))?;
    Ok(DirectionInfo { model: QuadraticModel::new(slope, curvature), status, damping, convergence })
}
