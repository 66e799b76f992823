//! The runtime's errors as the package's exceptions.

use pyo3::prelude::*;
use tightfit::Error;

mod python {
    pyo3::import_exception!(tightfit._errors, Error);
    pyo3::import_exception!(tightfit._errors, DeviceLostError);
    pyo3::import_exception!(tightfit._errors, OutOfMemoryError);
}

pub(crate) trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for tightfit::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| match error {
            Error::OutOfMemory(_) | Error::OutOfHostMemory(_) => {
                python::OutOfMemoryError::new_err(error.to_string())
            }
            _ if error.is_device_lost() => python::DeviceLostError::new_err(error.to_string()),
            _ => python::Error::new_err(error.to_string()),
        })
    }
}
