//! What long work tells its caller as it goes. The public `Event` has each of these, and the steps of training too.

#[derive(Debug)]
pub(crate) enum Progress<'a> {
    /// Something that a person would want to know, such as a skipped file.
    Note(&'a str),
    /// A part of a model has arrived from the hub.
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "only the hub client downloads models"))]
    Download(Download<'a>),
    /// A pass over the data, such as `tokenizing`, has read `done` of `total` bytes.
    Preparing { task: &'a str, done: u64, total: u64 },
    /// Work such as `calibrating` has done `done` of its `total` parts.
    Working { task: &'a str, done: u64, total: u64 },
    /// An evaluation has covered `done` of `total` positions.
    Evaluating { done: u64, total: u64 },
}

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes downloaded so far.
    pub done: u64,
    /// The file's size in bytes. The last report of a file has `done` equal to this.
    pub total: u64,
}
