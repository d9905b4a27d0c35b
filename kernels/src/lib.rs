//! The CUDA sources of mila, embedded as text so that they travel inside the binary.
//!
//! There are none yet: the CUDA back end only looks for the driver.
