//! Tests of the library through its public API, in one binary so that it is linked once.

mod backend;
mod custom;
mod duplicates;
mod fisher;
mod fisher_errors;
mod fit_cases;
mod fit_formulas;
mod fit_inference;
mod fit_models;
mod fixtures;
mod generators;
mod kernels;
mod likelihoods;
mod network;
mod nist;
mod opaque;
mod outliers;
mod predictor;
mod resuming;
mod rules;
mod steps;
mod streams;
mod training;
mod training_options;
mod uncertainty;
mod whitening;
