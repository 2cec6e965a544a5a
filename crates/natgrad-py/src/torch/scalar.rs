//! A scalar that is on the host or on a device.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use natgrad::backend::Scalar;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyFloat;

#[derive(Clone)]
pub enum TorchScalar {
    Host(f64),
    /// A float64 tensor with 0 dimensions.
    Device(Arc<Py<PyAny>>),
    /// A deferred error, which is raised when the scalar is next passed to Python.
    Failed(Arc<PyErr>),
}

impl TorchScalar {
    pub fn from_python(value: Bound<'_, PyAny>) -> Self {
        match value.cast::<PyFloat>() {
            Ok(float) => Self::Host(float.value()),
            Err(_) => Self::Device(Arc::new(value.unbind())),
        }
    }

    /// Calls a function of `natgrad.torch._backend`, unless both scalars are on the host.
    fn apply_binary_op(self, other: Self, host_op: fn(f64, f64) -> f64, name: &str) -> Self {
        if let (Self::Host(a), Self::Host(b)) = (&self, &other) {
            return Self::Host(host_op(*a, *b));
        }
        Python::attach(|py| {
            static COMBINE: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
            COMBINE.import(py, "natgrad.torch._backend", "combine")?.call1((name, &self, &other)).map(Self::from_python)
        })
        .unwrap_or_else(|error| Self::Failed(Arc::new(error)))
    }
}

impl<'py> IntoPyObject<'py> for &TorchScalar {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            TorchScalar::Host(value) => value.into_bound_py_any(py),
            TorchScalar::Device(tensor) => Ok(tensor.bind(py).clone()),
            TorchScalar::Failed(error) => Err(error.clone_ref(py)),
        }
    }
}

impl From<f64> for TorchScalar {
    fn from(value: f64) -> Self {
        Self::Host(value)
    }
}

macro_rules! impl_operators {
    ($($name:ident $method:ident),*) => {$(
        impl $name for TorchScalar {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.apply_binary_op(other, f64::$method, stringify!($method))
            }
        }
    )*};
}
impl_operators!(Add add, Sub sub, Mul mul, Div div);

impl Scalar for TorchScalar {
    fn sqrt(self) -> Self {
        self.apply_binary_op(0.5.into(), |value, _| value.sqrt(), "pow")
    }

    fn min(self, other: Self) -> Self {
        self.apply_binary_op(other, f64::min, "min")
    }

    fn max(self, other: Self) -> Self {
        self.apply_binary_op(other, f64::max, "max")
    }

    fn finite_indicator(self) -> Self {
        self.apply_binary_op(f64::INFINITY.into(), |value, _| value.finite_indicator(), "within")
    }
}
