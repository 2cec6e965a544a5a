//! The decisions before a parameter's first step: its weight scale, its tiles and the shapes of its state.

use natgrad::Matrix;
use natgrad::whitening::{
    Budget, InitialValue, ModelStatistics, Shape, WeightStatistics, compute_row_stride, count_state_entries,
    describe_state,
};
use numpy::PyReadonlyArray2;
use pyo3::prelude::*;

use super::{TilingPairs, WhiteningController, parse_tilings};
use crate::error::Result;

/// Collects the shapes and the initial weights of a model's parameters.
#[pyclass(module = "natgrad._native")]
#[derive(Default)]
pub struct WhiteningPlanner {
    shapes: Vec<Shape>,
    statistics: Vec<WeightStatistics>,
}

#[pymethods]
impl WhiteningPlanner {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// `read_rows(row_count, stride)` returns every `stride`th row of the parameter as a matrix of `row_count` rows.
    fn add_parameter(&mut self, dims: Vec<usize>, is_lookup_table: bool, read_rows: Bound<'_, PyAny>) -> PyResult<()> {
        let shape = Shape::from_tensor_dims(&dims, is_lookup_table);
        let rows: PyReadonlyArray2<'_, f64> = read_rows.call1((shape.dims[0], compute_row_stride(shape)))?.extract()?;
        let rows = rows.as_array();
        let rows = Matrix::from_fn(rows.nrows(), rows.ncols(), |row, column| rows[(row, column)]);
        self.shapes.push(shape);
        self.statistics.push(WeightStatistics::from_rows(shape, rows));
        Ok(())
    }

    /// Adds the first `count` parameters to `controller`, and returns the index and the tilings of each.
    /// The other parameters are frozen or have been added before.
    #[pyo3(signature = (controller, count, *, max_entry_count, forward_cost, is_accelerated, basis_update_period, is_local))]
    #[expect(clippy::too_many_arguments, reason = "they are keyword-only in Python")]
    fn add_blocks(
        &self,
        controller: &mut WhiteningController,
        count: usize,
        max_entry_count: Option<usize>,
        forward_cost: Option<f64>,
        is_accelerated: bool,
        basis_update_period: Option<u64>,
        is_local: bool,
    ) -> Result<Vec<(usize, TilingPairs)>> {
        let (shapes, (added, others)) = (&self.shapes[..count], self.statistics.split_at(count));
        let model = ModelStatistics::new(added, others);
        let budget = Budget { max_entry_count, forward_cost, is_accelerated, trained_fraction: model.trained_fraction };
        let plan = budget.create_plan(shapes);
        let entry_count: usize = plan.tilings.iter().copied().map(count_state_entries).sum();
        if let Some(max_entry_count) = max_entry_count.filter(|&max_entry_count| entry_count > max_entry_count) {
            let factor = entry_count as f64 / max_entry_count.max(1) as f64;
            let message =
                format!("the optimizer's state needs at least {factor:.2} times the limit `memory`: raise it");
            return Err(natgrad::Error::Memory(message).into());
        }
        let period = basis_update_period.unwrap_or(plan.basis_update_period);
        let blocks = shapes.iter().zip(added).zip(plan.tilings).map(|((&shape, statistics), tilings)| {
            let index = controller.0.add_block(shape, statistics.compute_scale(&model), period, is_local);
            (index, tilings.map(|tiling| (tiling.dim, tiling.tile_dim)))
        });
        Ok(blocks.collect())
    }

    /// The name, the shape and the initial value of each tensor of a block's state.
    #[staticmethod]
    fn describe_state(tilings: TilingPairs) -> Vec<(&'static str, Vec<usize>, &'static str)> {
        let get_name = |value| match value {
            InitialValue::Zeros => "zeros",
            InitialValue::Ones => "ones",
            InitialValue::Identity => "identity",
        };
        describe_state(parse_tilings(tilings)).map(|(name, shape, value)| (name, shape, get_name(value))).into()
    }
}
