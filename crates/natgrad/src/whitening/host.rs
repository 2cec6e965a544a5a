//! Steps on blocks in host memory, which the threads take in order of decreasing cost.

use std::sync::{Mutex, PoisonError};

use super::controller::{Controller, LearningRatePhase, Measurement};
use super::plan::count_rotation_cost;
use super::preconditioner::{InitialValue, STATE_TENSOR_COUNT, State, StepScalars, describe_state};
use super::schedule::BasisUpdate;
use crate::linalg::real::{sum_pairs, vectorized};
use crate::linalg::stack::{CpuStack, Norms, StackBackend, Tiling};
use crate::linalg::threads::STREAMING_COST;
use crate::{Error, Matrix, Real, Result};

/// Below this many multiply-adds for each thread, waking one costs more than it saves.
const MIN_THREAD_COST: usize = 4_000_000;

/// The passes of a step over a block's entries.
const PASS_COUNT: usize = 5;

/// The state of one block, borrowed for a step.
pub struct HostState<'a, T> {
    /// The tilings of its rows and columns.
    pub tilings: [Tiling; 2],
    /// Its tensors.
    pub state: State<&'a mut [T]>,
}

/// One block with a gradient, borrowed for a step.
pub struct HostBlock<'a, T> {
    /// Its index in the [`Controller`].
    pub index: usize,
    /// The parameters, in row-major order.
    pub parameters: &'a mut [T],
    /// Their gradient.
    pub gradient: &'a [T],
    /// Multiplies the step.
    pub learning_rate: f64,
    /// Its state.
    pub state: HostState<'a, T>,
}

/// The initial tensors of a block's state, each as one row.
pub(crate) fn allocate_state<T: Real>(tilings: [Tiling; 2]) -> [Matrix<T>; STATE_TENSOR_COUNT] {
    describe_state(tilings).map(|(_, shape, value)| {
        let dim = shape[shape.len() - 1];
        let is_one = |index: usize| match value {
            InitialValue::Zeros => false,
            InitialValue::Ones => true,
            InitialValue::Identity => index / dim % dim == index % dim,
        };
        Matrix::from_fn(1, shape.iter().product(), |_, index| if is_one(index) { T::ONE } else { T::ZERO })
    })
}

/// The Euclidean norm. Summing in chunks keeps it precise for a long slice.
pub(crate) fn compute_norm<T: Real>(x: &[T]) -> f64 {
    let mut sum = 0.0;
    vectorized!(for chunk in x.chunks(1 << 14) {
        sum += sum_pairs(chunk, chunk, |a, b| a * b).as_f64();
    });
    sum.sqrt()
}

/// Takes one step on up to `thread_count` threads. Returns false, and changes nothing, if a gradient is not finite.
/// Any [`Schedule::basis_update`](super::Schedule::basis_update) is left to [`update_host_bases`].
pub fn take_host_step<T: Real>(
    controller: &mut Controller,
    blocks: Vec<HostBlock<'_, T>>,
    phase: LearningRatePhase,
    thread_count: usize,
) -> Result<bool> {
    for HostBlock { index, parameters, gradient, state, .. } in &blocks {
        let (actual, expected) = ([parameters.len(), gradient.len()], state.tilings[0].dim * state.tilings[1].dim);
        if actual != [expected; 2] {
            return Err(Error::Data(format!(
                "block {index} and its gradient have {actual:?} entries, and its state is for {expected}: \
                 create a new optimizer after resizing a parameter"
            )));
        }
    }
    let gradients =
        Vec::from_iter(blocks.iter().map(|block| (block.gradient.len() * STREAMING_COST / 4, block.gradient)));
    let gradient_norms = map_in_parallel(gradients, thread_count, |gradient| Ok(compute_norm(gradient)))?;
    if !gradient_norms.iter().all(|norm| norm.is_finite()) {
        return Ok(false);
    }
    let tasks = Vec::from_iter(blocks.into_iter().zip(gradient_norms).map(|(block, gradient_norm)| {
        let cost = count_rotation_cost(block.state.tilings) + block.gradient.len() * PASS_COUNT * STREAMING_COST;
        (cost, (block, gradient_norm))
    }));
    let measurements = map_in_parallel(tasks, thread_count, |(block, gradient_norm)| {
        let HostBlock { index, parameters, gradient, learning_rate, state: HostState { tilings, mut state } } = block;
        let (backend, bounds) = (CpuStack::new(tilings), controller.compute_bounds(index, learning_rate));
        let to_scalar = |value| [T::from_f64(value)];
        let [threshold, norm, clipping_norm] =
            [bounds.clipping_threshold, gradient_norm, bounds.clipping_norm].map(to_scalar);
        let scalars = StepScalars {
            gradient_scale: &*backend.divide_bounded(&threshold, &norm, &clipping_norm)?,
            update_norm: &to_scalar(bounds.update_norm),
            min_direction_norm: &to_scalar(bounds.min_direction_norm),
        };
        let norms = state.take_step(&backend, parameters, gradient, &controller.create_schedule(index), scalars)?;
        let norms = Norms::from_array(norms.into_array().map(|scalar| scalar[0].as_f64()));
        Ok(Measurement { index, gradient_norm, norms })
    })?;
    controller.record_step(&measurements, phase);
    Ok(true)
}

/// Updates the eigenbases of some blocks, on up to `thread_count` threads.
pub fn update_host_bases<T: Real>(blocks: Vec<(HostState<'_, T>, BasisUpdate)>, thread_count: usize) -> Result<()> {
    let estimate_cost = |tilings: [Tiling; 2]| {
        tilings.iter().map(|tiling| 6 * tiling.count_tile_entries() * tiling.tile_dim).sum::<usize>()
    };
    let tasks = Vec::from_iter(blocks.into_iter().map(|block| (estimate_cost(block.0.tilings), block)));
    let update_block = |(mut block, update): (HostState<'_, T>, BasisUpdate)| {
        block.state.update_bases(&CpuStack::new(block.tilings), update)
    };
    map_in_parallel(tasks, thread_count, update_block).map(drop)
}

/// The result of `work` for each task, in the order of `tasks`, which are given with their costs. The calling thread
/// works too: the caller's other threads, such as those of PyTorch, may still be spinning on the other cores.
fn map_in_parallel<Task: Send, Output: Send>(
    tasks: Vec<(usize, Task)>,
    max_thread_count: usize,
    work: impl Fn(Task) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    let total_cost: usize = tasks.iter().map(|task| task.0).sum();
    let thread_count = max_thread_count.min(tasks.len()).min(total_cost / MIN_THREAD_COST);
    if thread_count <= 1 {
        return tasks.into_iter().map(|(_, task)| work(task)).collect();
    }
    let mut outputs = Vec::from_iter(tasks.iter().map(|_| None));
    let mut queue = Vec::from_iter(tasks.into_iter().zip(&mut outputs));
    queue.sort_by_key(|((cost, _), _)| *cost);
    let queue = Mutex::new(queue);
    let pop_task = || queue.lock().unwrap_or_else(PoisonError::into_inner).pop();
    let drain_queue = || {
        while let Some(((_, task), output)) = pop_task() {
            *output = Some(work(task));
        }
    };
    rayon::in_place_scope(|scope| {
        (1..thread_count).for_each(|_| scope.spawn(|_| drain_queue()));
        drain_queue();
    });
    outputs.into_iter().flatten().collect()
}
