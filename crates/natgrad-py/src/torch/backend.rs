//! [`Backend`] on PyTorch tensors. Each operation is a method of Python's `TorchBackend`, which returns its result.

use std::ops::Range;
use std::sync::Arc;

use natgrad::backend::{Backend, Map};
use natgrad::{Matrix, Result};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use super::call_python;
use super::scalar::TorchScalar;

#[derive(Clone)]
pub struct TorchBackend {
    kernels: Arc<Py<PyAny>>,
    epsilon: f64,
}

pub struct Tensor {
    shape: (usize, usize),
    /// `None` for a zero matrix and for a released one, which take no memory.
    entries: Option<Py<PyAny>>,
}

impl Tensor {
    pub fn from_python(entries: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            shape: entries.getattr(pyo3::intern!(entries.py(), "shape"))?.extract()?,
            entries: Some(entries.unbind()),
        })
    }

    pub fn from_iterable(iterable: &Bound<'_, PyAny>) -> PyResult<Vec<Self>> {
        iterable.try_iter()?.map(|entries| Self::from_python(entries?)).collect()
    }

    pub fn entries(&self) -> Option<&Py<PyAny>> {
        self.entries.as_ref()
    }
}

/// A matrix as an argument to Python. The conversion materializes a zero matrix.
pub struct TensorArgument<'a>(&'a TorchBackend, &'a Tensor);

impl<'py> IntoPyObject<'py> for TensorArgument<'_> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match &self.1.entries {
            Some(entries) => Ok(entries.bind(py).clone()),
            None => self.0.kernels.bind(py).call_method1("zeros", self.1.shape),
        }
    }
}

impl TorchBackend {
    pub fn new(kernels: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { epsilon: kernels.getattr("epsilon")?.extract()?, kernels: Arc::new(kernels.unbind()) })
    }

    pub fn to_argument<'a>(&'a self, x: &'a Tensor) -> TensorArgument<'a> {
        TensorArgument(self, x)
    }

    pub fn to_arguments<'a>(&'a self, blocks: &'a [Tensor]) -> Vec<TensorArgument<'a>> {
        blocks.iter().map(|block| self.to_argument(block)).collect()
    }

    fn call(&self, name: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<Py<PyAny>> {
        call_python(|py| self.kernels.bind(py).call_method1(name, arguments).map(Bound::unbind))
    }

    fn call_for_scalar(&self, name: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<TorchScalar> {
        call_python(|py| self.kernels.bind(py).call_method1(name, arguments).map(TorchScalar::from_python))
    }

    fn call_and_assign(&self, out: &mut Tensor, name: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        self.call(name, arguments).map(|entries| out.entries = Some(entries))
    }

    /// out ← decay·out + the result of the method `name`.
    fn call_and_accumulate(
        &self,
        out: &mut Tensor,
        decay: f64,
        name: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<()> {
        let term = self.call(name, arguments)?;
        out.entries = Some(match &out.entries {
            Some(entries) if decay != 0.0 => self.call("axpby", (entries, decay, 1.0, term))?,
            _ => term,
        });
        Ok(())
    }
}

impl Backend for TorchBackend {
    type Matrix = Tensor;
    type Scalar = TorchScalar;

    fn epsilon(&self) -> f64 {
        self.epsilon
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor { shape: (rows, columns), entries: None })
    }

    fn shape(&self, matrix: &Tensor) -> (usize, usize) {
        matrix.shape
    }

    fn reshape(&self, matrix: &mut Tensor, rows: usize, columns: usize) -> Result<()> {
        self.zeros(rows, columns).map(|zeros| *matrix = zeros)
    }

    fn upload(&self, x: &Matrix<f64>) -> Result<Tensor> {
        let shape = (x.rows(), x.columns());
        call_python(|py| {
            Tensor::from_python(
                self.kernels.bind(py).call_method1("upload", (PyArray1::from_slice(py, x.as_slice()), shape))?,
            )
        })
    }

    fn download(&self, x: &Tensor) -> Result<Matrix<f64>> {
        let (flat, mut out) = (self.call("download", (self.to_argument(x),))?, Matrix::zeros(x.shape.0, x.shape.1));
        call_python(|py| {
            out.as_mut_slice().copy_from_slice(flat.extract::<PyReadonlyArray1<'_, f64>>(py)?.as_slice()?);
            Ok(out)
        })
    }

    fn fill(&self, out: &mut Tensor, value: f64) -> Result<()> {
        self.call_and_assign(out, "full", (out.shape, value))
    }

    fn copy(&self, out: &mut Tensor, offset: usize, x: &Tensor, entries: Range<usize>) -> Result<()> {
        let copied =
            self.call("copy", (self.to_argument(out), offset, self.to_argument(x), entries.start, entries.end));
        copied.map(|entries| out.entries = Some(entries))
    }

    fn submatrix(&self, x: &Tensor, rows: Range<usize>, columns: Range<usize>) -> Result<Tensor> {
        let shape = (rows.len(), columns.len());
        Ok(Tensor {
            shape,
            entries: Some(self.call("submatrix", (self.to_argument(x), (rows.start, columns.start), shape))?),
        })
    }

    fn copy_submatrix(&self, out: &mut Tensor, corner: (usize, usize), x: &Tensor) -> Result<()> {
        let copied = self.call("copy_submatrix", (out.entries(), out.shape, corner, self.to_argument(x)));
        copied.map(|entries| out.entries = Some(entries))
    }

    fn axpby(&self, out: &mut Tensor, decay: TorchScalar, scale: TorchScalar, x: &Tensor) -> Result<()> {
        let sum = self.call("axpby", (out.entries(), &decay, &scale, self.to_argument(x)));
        sum.map(|entries| out.entries = Some(entries))
    }

    fn scale(&self, x: &mut Tensor, factor: TorchScalar) -> Result<()> {
        self.call("scale", (self.to_argument(x), &factor)).map(|entries| x.entries = Some(entries))
    }

    fn entrywise_product(&self, out: &mut Tensor, decay: f64, a: &Tensor, b: &Tensor) -> Result<()> {
        self.call_and_accumulate(out, decay, "entrywise_product", (self.to_argument(a), self.to_argument(b)))
    }

    fn map(&self, out: &mut Tensor, function: Map, x: &Tensor, shift: &TorchScalar) -> Result<()> {
        self.call_and_assign(out, "map", (format!("{function:?}"), self.to_argument(x), shift))
    }

    fn sum(&self, x: &Tensor) -> Result<TorchScalar> {
        self.call_for_scalar("sum", (self.to_argument(x),))
    }

    fn min(&self, x: &Tensor) -> Result<TorchScalar> {
        self.call_for_scalar("min", (self.to_argument(x),))
    }

    fn dot(&self, a: &Tensor, b: &Tensor) -> Result<TorchScalar> {
        self.call_for_scalar("dot", (self.to_argument(a), self.to_argument(b)))
    }

    fn row_dots(&self, out: &mut Tensor, decay: f64, a: &Tensor, b: &Tensor) -> Result<()> {
        self.call_and_accumulate(out, decay, "row_dots", (self.to_argument(a), self.to_argument(b)))
    }

    fn trace(&self, x: &Tensor) -> Result<TorchScalar> {
        self.call_for_scalar("trace", (self.to_argument(x),))
    }

    fn diagonal(&self, out: &mut Tensor, x: &Tensor) -> Result<()> {
        self.call_and_assign(out, "diagonal", (self.to_argument(x), out.shape))
    }

    /// The tensors always store both triangles.
    fn symmetrize(&self, _: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn product(&self, out: &mut Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        self.call_and_assign(out, "product", (self.to_argument(a), self.to_argument(b)))
    }

    fn transposed_product(&self, out: &mut Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        self.call_and_assign(out, "transposed_product", (self.to_argument(a), self.to_argument(b)))
    }

    fn product_with_transpose(&self, out: &mut Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        self.call_and_assign(out, "product_with_transpose", (self.to_argument(a), self.to_argument(b)))
    }

    fn outer_products(&self, out: &mut Tensor, offset: usize, decay: f64, a: &Tensor, b: &Tensor) -> Result<()> {
        let products = self
            .call("outer_products", (self.to_argument(out), offset, decay, self.to_argument(a), self.to_argument(b)));
        products.map(|entries| out.entries = Some(entries))
    }

    fn gram(&self, out: &mut Tensor, decay: f64, scale: f64, x: &Tensor) -> Result<()> {
        self.call_and_accumulate(out, decay, "gram", (self.to_argument(x), scale, out.shape))
    }

    fn qr_update(&self, _: &mut Tensor, _: TorchScalar, _: TorchScalar, _: &Tensor) -> Result<()> {
        Err(natgrad::Error::Unsupported(
            "the PyTorch backend has no QR update for a triangular root: use float64 instead".into(),
        ))
    }

    fn kernel(&self, out: &mut Tensor, pairs: &[(Tensor, Tensor)]) -> Result<()> {
        self.call_and_assign(
            out,
            "kernel",
            (Vec::from_iter(pairs.iter().map(|(a, b)| (self.to_argument(a), self.to_argument(b)))),),
        )
    }

    fn cholesky(&self, x: &mut Tensor, shift: &TorchScalar) -> Result<TorchScalar> {
        let result = self.call("cholesky", (self.to_argument(x), shift))?;
        call_python(|py| {
            let (factor, status) = result.extract(py)?;
            x.entries = Some(factor);
            Ok(TorchScalar::from_python(status))
        })
    }

    fn cholesky_solve(&self, x: &mut Tensor, factor: &Tensor) -> Result<()> {
        self.call("cholesky_solve", (self.to_argument(x), self.to_argument(factor)))
            .map(|entries| x.entries = Some(entries))
    }

    fn solve_triangular(&self, x: &mut Tensor, factor: &Tensor) -> Result<()> {
        self.call("solve_triangular", (self.to_argument(x), self.to_argument(factor)))
            .map(|entries| x.entries = Some(entries))
    }

    fn decompose_symmetric(&self, vectors: &mut Tensor, values: &mut Tensor, x: &Tensor) -> Result<TorchScalar> {
        let result = self.call("decompose_symmetric", (self.to_argument(x), values.shape))?;
        call_python(|py| {
            let status;
            (vectors.entries, values.entries, status) = result.extract(py)?;
            Ok(TorchScalar::from_python(status))
        })
    }

    fn cholesky_inverse(&self, out: &mut Tensor, factor: &mut Tensor) -> Result<()> {
        self.call_and_assign(out, "cholesky_inverse", (self.to_argument(factor),))?;
        factor.entries = None;
        Ok(())
    }

    /// Sequential, since PyTorch parallelizes each operation itself.
    fn for_each<Item: Send>(
        &self,
        items: &mut [Item],
        _: usize,
        operation: impl Fn(usize, &mut Item) -> Result<()> + Sync,
    ) -> Result<()> {
        items.iter_mut().enumerate().try_for_each(|(index, item)| operation(index, item))
    }

    fn read<const N: usize>(&self, scalars: [TorchScalar; N]) -> Result<[f64; N]> {
        let values = self.call("read", (Vec::from_iter(&scalars),))?;
        call_python(|py| values.extract(py))
    }
}
