//! Tile sizes and the period of basis updates, from a memory budget and a FLOP budget.

use super::preconditioner::describe_state;
use crate::defaults::whitening::{BUDGET, FACTORS};
use crate::linalg::stack::Tiling;

/// A parameter as a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The numbers of rows and columns.
    pub dims: [usize; 2],
    /// Whether the rows are looked up by index. Then most of them have no gradient in a step, and must not be mixed.
    pub is_lookup_table: bool,
}

impl Shape {
    /// The matrix of a tensor with the dimensions `dims`, in row-major order. A vector is one row. A convolution kernel
    /// has a row for each output channel, and a batch of large matrices has the rows of them all.
    pub fn from_tensor_dims(dims: &[usize], is_lookup_table: bool) -> Self {
        let count: usize = dims.iter().product();
        let rows = match Vec::from_iter(dims.iter().copied().filter(|&dim| dim > 1))[..] {
            [] | [_] => 1,
            [.., _, _, last] if last > BUDGET.max_kernel_dim => count / last,
            [first, ..] => first,
        };
        Self { dims: [rows, count / rows], is_lookup_table }
    }

    /// The number of parameters.
    pub fn count_entries(self) -> usize {
        self.dims[0] * self.dims[1]
    }

    /// The largest tiles, up to `max_tile_dim`, with which the state has at most `max_entry_count` entries.
    fn fit_tiles(self, max_tile_dim: usize, max_entry_count: usize) -> [Tiling; 2] {
        let [rows, columns] = self.dims;
        let is_sparse = self.is_lookup_table && rows > columns;
        let mut tilings = self.dims.map(|dim| Tiling { dim, tile_dim: dim });
        for (tiling, is_sparse) in tilings.iter_mut().zip([is_sparse, false]) {
            if rows == 1 || is_sparse || tiling.dim > BUDGET.max_tiled_dim {
                tiling.tile_dim = 1;
            }
        }
        loop {
            let is_too_large = count_state_entries(tilings) > max_entry_count;
            let widest = &mut tilings[usize::from(tilings[1].tile_dim >= tilings[0].tile_dim)];
            if !widest.is_dense() || (widest.tile_dim <= max_tile_dim && !is_too_large) {
                return tilings;
            }
            let min_tile_dim = if is_too_large { BUDGET.min_tile_dim } else { BUDGET.min_efficient_tile_dim };
            let tile_dim = widest.dim.div_ceil(widest.dim.div_ceil(widest.tile_dim - 1));
            widest.tile_dim = if tile_dim < min_tile_dim { 1 } else { tile_dim };
        }
    }
}

/// The entries of a block's state.
pub fn count_state_entries(tilings: [Tiling; 2]) -> usize {
    describe_state(tilings).iter().map(|(_, shape, _)| shape.iter().product::<usize>()).sum()
}

/// The multiply-adds of a block's rotations in one step.
pub(crate) fn count_rotation_cost([left, right]: [Tiling; 2]) -> usize {
    2 * (left.count_tile_entries() * right.dim + right.count_tile_entries() * left.dim)
}

/// The resources that whitening may use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// The entries of the state. By default, a fixed multiple of the parameters.
    pub max_entry_count: Option<usize>,
    /// The multiply-adds of the forward passes of a step, if they are known.
    pub forward_cost: Option<f64>,
    /// Whether the blocks are on an accelerator.
    pub is_accelerated: bool,
    /// The fraction of the model that is trained already, where whitening gains less.
    pub trained_fraction: f64,
}

/// The tiles of each block, and the period of basis updates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The tilings of each block's rows and columns.
    pub tilings: Vec<[Tiling; 2]>,
    /// The period of basis updates, in steps.
    pub basis_update_period: u64,
}

impl Budget {
    /// Each block gets memory in proportion to its parameters. The tiles then shrink until the FLOP budget is met.
    /// If the memory does not suffice for diagonal factors, the plan has those nevertheless.
    pub fn create_plan(&self, shapes: &[Shape]) -> Plan {
        let parameter_count = shapes.iter().map(|shape| shape.count_entries()).sum::<usize>().max(1) as f64;
        let default_entry_count = BUDGET.memory_ratio * parameter_count.max(BUDGET.min_parameter_count as f64);
        let memory_ratio = self.max_entry_count.map_or(default_entry_count, |count| count as f64) / parameter_count;
        let max_cost = self.compute_max_cost();
        let mut max_tile_dim = BUDGET.max_tile_dim;
        loop {
            let fit =
                |shape: &Shape| shape.fit_tiles(max_tile_dim, (memory_ratio * shape.count_entries() as f64) as usize);
            let tilings = Vec::from_iter(shapes.iter().map(fit));
            let cost = tilings.iter().map(|&tilings| count_rotation_cost(tilings) as f64).sum::<f64>();
            if cost <= max_cost {
                let is_cheap = cost <= BUDGET.short_period_cost_fraction * max_cost;
                return Plan { tilings, basis_update_period: FACTORS.basis_update_period << u32::from(!is_cheap) };
            }
            max_tile_dim = tilings.iter().flatten().map(|tiling| tiling.tile_dim).max().unwrap_or(1) - 1;
        }
    }

    fn compute_max_cost(&self) -> f64 {
        let Some(forward_cost) = self.forward_cost else { return f64::INFINITY };
        let (ratio, min_cost) = if self.is_accelerated {
            (BUDGET.accelerator_cost_ratio, BUDGET.accelerator_min_cost)
        } else {
            (BUDGET.cpu_cost_ratio, BUDGET.cpu_min_cost)
        };
        f64::max(ratio * forward_cost * BUDGET.trained_cost_factor.powf(self.trained_fraction), min_cost)
    }
}
