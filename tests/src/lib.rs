//! What the tests, the fuzz targets and the benchmarks share.

#[cfg(any(test, doctest))]
mod manual;
pub mod overload;
pub mod properties;
pub mod sim;
