//! Natural gradient descent: each step is measured by how far it moves a model's predictions.
//!
//! A [`Trainer`] trains a network on a [`Dataset`], and chooses the learning rate, the damping and when to stop:
//!
//! ```
#![doc = include_str!("../examples/train.rs")]
//! ```
//!
//! A [`Fitter`] fits a formula or a GLM, with standard errors.
//! A [`Fisher`] is the Fisher information itself, and an [`Optimizer`] takes steps in a loop of your own.
//!
//! Below them, an algorithm is one [`likelihood`], one [`fisher`] structure and one step-size rule of the [`optimizer`].
//! They reach a [`model`] only through the traits of [`objective`], and compute only through those of [`backend`].
//! Every tuned constant is in [`defaults`].
//!
//! The method is that of Amari (1998), "Natural Gradient Works Efficiently in Learning", Neural Computation 10(2), as
//! reviewed by Martens (2020), "New Insights and Perspectives on the Natural Gradient Method", arXiv:1412.1193.

pub mod data;
pub mod defaults;
mod error;
pub mod fisher;
pub mod fit;
pub mod io;
pub mod likelihood;
pub mod limits;
pub mod linalg;
pub mod model;
pub mod objective;
pub mod optimizer;
pub mod predictor;
pub mod trace;
pub mod train;
pub mod whitening;

pub use data::{Dataset, Table};
pub use error::{Error, Result};
pub use fisher::Fisher;
pub use fit::{Fit, Fitter};
pub use io::archive::Tensors;
pub use io::atomic::{Destination, write_atomically};
pub use io::checkpoint::Checkpoint;
pub use linalg::threads::in_pool;
pub use linalg::{Matrix, Real, backend};
pub use optimizer::{Optimizer, Rule};
pub use predictor::Predictor;
pub use train::{Budget, Trainer};

/// The random generator behind every draw. Its output is the same on every platform.
pub type Random = rand::rngs::Xoshiro256PlusPlus;

/// Runs the code in the docs as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/fisher.md")]
#[doc = include_str!("../../../docs/optimizer.md")]
#[doc = include_str!("../../../docs/whitening.md")]
#[doc = include_str!("../tests/released_samples.md")]
struct Docs;
