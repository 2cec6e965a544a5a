//! [`StackBackend`] on the tensors of any device. Each operation is the method of that name of Python's `StackKernels`.

use natgrad::Result;
use natgrad::linalg::stack::{Norms, Side, StackBackend, Tiling};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use super::parse_tilings;

pub(super) type Tensor<'py> = Bound<'py, PyAny>;

pub(super) struct DeviceStack<'py> {
    kernels: Bound<'py, PyAny>,
    tilings: [Tiling; 2],
}

impl<'py> DeviceStack<'py> {
    pub fn new(kernels: Bound<'py, PyAny>) -> PyResult<Self> {
        Ok(Self { tilings: parse_tilings(kernels.getattr("tilings")?.extract()?), kernels })
    }

    fn call(&self, name: &str, arguments: impl PyCallArgs<'py>) -> Result<Box<Tensor<'py>>> {
        self.kernels.call_method1(name, arguments).map(Box::new).map_err(wrap_exception)
    }
}

fn wrap_exception(exception: PyErr) -> natgrad::Error {
    natgrad::Error::Backend(Box::new(exception))
}

impl<'py> StackBackend for DeviceStack<'py> {
    type Tensor = Tensor<'py>;
    type Owned = Box<Tensor<'py>>;

    fn get_tilings(&self) -> [Tiling; 2] {
        self.tilings
    }

    fn rotate(&self, x: &Tensor<'py>, scale: &Tensor<'py>, bases: [&Tensor<'py>; 2]) -> Result<Self::Owned> {
        self.call("rotate", (x, scale, bases))
    }

    fn subtract_rotated(
        &self,
        out: &mut Tensor<'py>,
        x: Self::Owned,
        scale: &Tensor<'py>,
        bases: [&Tensor<'py>; 2],
    ) -> Result<()> {
        self.call("subtract_rotated", (&*out, *x, scale, bases)).map(drop)
    }

    fn rotate_side(&self, side: Side, x: &mut Tensor<'py>, tiles: &Tensor<'py>) -> Result<()> {
        self.call("rotate_side", (side as usize, &*x, tiles)).map(drop)
    }

    fn average_squares(
        &self,
        averages: [&mut Tensor<'py>; 2],
        weight: f64,
        x: &Tensor<'py>,
        scales: [&Tensor<'py>; 2],
    ) -> Result<()> {
        self.call("average_squares", (averages.map(|average| &*average), weight, x, scales)).map(drop)
    }

    fn average_gram(
        &self,
        side: Side,
        tiles: &mut Tensor<'py>,
        weight: f64,
        x: &Tensor<'py>,
        scale: &Tensor<'py>,
    ) -> Result<()> {
        self.call("average_gram", (side as usize, &*tiles, weight, x, scale)).map(drop)
    }

    fn average_and_scale(
        &self,
        average: &mut Tensor<'py>,
        weights: [f64; 2],
        x: &mut Self::Owned,
        scales: [&Tensor<'py>; 2],
    ) -> Result<Norms<Self::Owned>> {
        let tensors = self.call("average_and_scale", (&*average, weights, &**x, scales))?;
        Ok(Norms::from_array(tensors.extract::<[Tensor<'py>; 5]>().map_err(wrap_exception)?.map(Box::new)))
    }

    fn invert_normalized(&self, out: &mut Tensor<'py>, x: &Tensor<'py>, shift: f64) -> Result<()> {
        self.call("invert_normalized", (&*out, x, shift)).map(drop)
    }

    fn divide_bounded(
        &self,
        numerator: &Tensor<'py>,
        denominator: &Tensor<'py>,
        min_denominator: &Tensor<'py>,
    ) -> Result<Self::Owned> {
        self.call("divide_bounded", (numerator, denominator, min_denominator))
    }

    fn shift_and_sort(&self, _: Side, x: &Tensor<'py>, shift: f64) -> Result<Self::Owned> {
        self.call("shift_and_sort", (x, shift))
    }

    fn orthonormalize(&self, _: Side, x: &Tensor<'py>, fallback: &Tensor<'py>) -> Result<Self::Owned> {
        self.call("orthonormalize", (x, fallback))
    }

    fn multiply_tiles(&self, _: Side, a: &Tensor<'py>, is_transposed: bool, b: &Tensor<'py>) -> Result<Self::Owned> {
        self.call("multiply_tiles", (a, is_transposed, b))
    }

    fn copy_diagonal(&self, _: Side, out: &mut Tensor<'py>, tiles: &Tensor<'py>) -> Result<()> {
        self.call("copy_diagonal", (&*out, tiles)).map(drop)
    }

    fn copy(&self, out: &mut Tensor<'py>, x: &Tensor<'py>) -> Result<()> {
        self.call("copy", (&*out, x)).map(drop)
    }
}
