//! Kronecker whitening: a step that needs only gradients.
//!
//! For each matrix of parameters, L ⊗ R is the Kronecker product nearest in KL divergence to the second moment of its
//! gradients, and the direction is L^(−1/2)·M·R^(−1/2) for the momentum M. That is the matrix counterpart of Adam, and
//! a relative of the natural gradient: it uses the square root of an empirical Fisher.
//!
//! The factors are those of KL-Shampoo: Lin et al. (2025), "Understanding and improving Shampoo and SOAP via
//! Kullback-Leibler minimization", arXiv:2509.03378. The eigenbases are tracked by orthogonal iteration, as in Vyas et
//! al. (2024), "SOAP: improving and stabilizing Shampoo using Adam", arXiv:2409.11321.
//!
//! | file | job |
//! |---|---|
//! | `preconditioner.rs` | the factors and the direction, on any [`StackBackend`](crate::linalg::stack::StackBackend) |
//! | `schedule.rs` | the weights of the moving averages, the damping and the periods |
//! | `plan.rs` | tile sizes, from a memory budget and a FLOP budget |
//! | `weight_scale.rs` | the size of a block's steps, from its initial weights |
//! | `controller.rs` | the automatic step size |
//! | `host.rs` | steps on borrowed host memory, on several threads |
//! | `optimizer.rs` | [`WhiteningOptimizer`], which combines them for Rust programs |

mod controller;
mod host;
mod optimizer;
mod plan;
mod preconditioner;
mod schedule;
mod weight_scale;

pub use controller::{Controller, LearningRatePhase, Measurement, StepBounds};
pub use host::{HostBlock, HostState, take_host_step, update_host_bases};
pub(crate) use host::{allocate_state, compute_norm};
pub use optimizer::WhiteningOptimizer;
pub(crate) use plan::count_rotation_cost;
pub use plan::{Budget, Plan, Shape, count_state_entries};
pub use preconditioner::{Factor, InitialValue, STATE_TENSOR_COUNT, State, StepScalars, describe_state};
pub use schedule::{BasisUpdate, Schedule};
pub use weight_scale::{ModelStatistics, WeightScale, WeightStatistics, compute_row_stride};
