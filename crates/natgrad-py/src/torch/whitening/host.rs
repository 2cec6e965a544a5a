//! Steps on CPU tensors, whose memory faer reads and writes through NumPy views.

use natgrad::Real;
use natgrad::whitening::{
    Controller, HostBlock, HostState, LearningRatePhase, STATE_TENSOR_COUNT, State, take_host_step, update_host_bases,
};
use numpy::{Element, PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::prelude::*;

use super::{BasisUpdatePair, TilingPairs, parse_basis_update, parse_tilings};
use crate::error::Result;
use crate::threads::detach;

/// A block's tilings and state.
type StateArrays<'py, T> = (TilingPairs, [PyReadwriteArrayDyn<'py, T>; STATE_TENSOR_COUNT]);

/// A block's index, learning rate, parameters, gradient and state.
type BlockArrays<'py, T> = (usize, f64, PyReadwriteArrayDyn<'py, T>, PyReadonlyArrayDyn<'py, T>, StateArrays<'py, T>);

fn borrow_state<'a, T: Element>((tilings, arrays): &'a mut StateArrays<'_, T>) -> HostState<'a, T> {
    let slices = arrays.each_mut().map(|array| array.as_slice_mut().expect("Python allocates the state contiguously"));
    HostState { tilings: parse_tilings(*tilings), state: State::from_array(slices) }
}

pub(super) fn take_step<T: Real + Element>(
    controller: &mut Controller,
    blocks: &Bound<'_, PyAny>,
    phase: LearningRatePhase,
    thread_count: usize,
) -> Result<bool> {
    let mut arrays: Vec<BlockArrays<'_, T>> = blocks.extract()?;
    let borrowed = arrays.iter_mut().map(|(index, learning_rate, parameters, gradient, state)| {
        Ok(HostBlock {
            index: *index,
            learning_rate: *learning_rate,
            parameters: parameters.as_slice_mut()?,
            gradient: gradient.as_slice()?,
            state: borrow_state(state),
        })
    });
    let borrowed = borrowed.collect::<PyResult<_>>()?;
    Ok(detach(blocks.py(), || take_host_step(controller, borrowed, phase, thread_count))?)
}

pub(super) fn update_bases<T: Real + Element>(blocks: &Bound<'_, PyAny>, thread_count: usize) -> Result<()> {
    let mut arrays: Vec<(StateArrays<'_, T>, BasisUpdatePair)> = blocks.extract()?;
    let borrowed =
        arrays.iter_mut().map(|(state, update)| (borrow_state(state), parse_basis_update(*update))).collect();
    Ok(detach(blocks.py(), || update_host_bases(borrowed, thread_count))?)
}
