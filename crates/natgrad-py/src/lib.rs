//! `natgrad._native`: converts arguments, delegates, and maps errors. Its types are in `_native.pyi`.

mod command;
mod config;
mod error;
mod fit;
mod frame;
mod progress;
mod rl;
mod table;
mod threads;
mod torch;
mod train;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::command::run_command;
    #[pymodule_export]
    use super::fit::{Fit, FittedModel, Fitter};
    #[pymodule_export]
    use super::frame::{Schema, convert_columns};
    #[pymodule_export]
    use super::rl::{Agent, Policy, native_ids};
    #[pymodule_export]
    use super::table::Table;
    #[pymodule_export]
    use super::torch::{TensorFisher, TensorOptimizer, WhiteningController, WhiteningPlanner};
    #[pymodule_export]
    use super::train::{IncrementalTrainer, Predictor, train};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
