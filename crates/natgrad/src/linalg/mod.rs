//! Matrices, and the [`Backend`](backend::Backend) trait in which the Fisher structures and the optimizer are written.
//!
//! This module imports nothing from the crate except its error type.

pub mod backend;
mod block;
pub(crate) mod matrix;
pub(crate) mod real;
pub mod stack;
pub(crate) mod threads;

pub use block::Block;
pub use matrix::Matrix;
pub use real::Real;
