//! What any program needs: files, HTTP, signals, progress reports, and numbers for people.

pub(crate) mod files;
#[cfg(feature = "download")]
pub(crate) mod http;
pub(crate) mod progress;
pub(crate) mod secrets;
pub(crate) mod show;
pub(crate) mod signals;
