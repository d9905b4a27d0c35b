//! Pages that show runs, made from the files in their folders.

mod axis;
mod chart;
mod config;
mod events;
mod live;
mod page;
mod run;
mod series;

use std::path::Path;

use anyhow::{Result, ensure};
pub use config::ReportConfig;
pub(crate) use live::Reporter;
use run::Run;
pub use run::RunSummary;

/// The page that a run keeps of itself.
pub(crate) const PAGE: &str = "report.html";

/// Writes one self-contained page that shows `runs` side by side, and gives their metrics. They may still be
/// training. `out` is replaced only if it is such a page already.
///
/// ```
/// # let (run, folder) = ("tests/fixtures/formats/version-1", tempfile::tempdir()?);
/// let summaries = mila::write_report(&[run], folder.path().join("report.html"))?;
/// assert_eq!((summaries[0].steps, summaries[0].planned_steps), (6, 8));
/// # Ok::<(), mila::Error>(())
/// ```
pub fn write_report(runs: &[impl AsRef<Path>], out: impl AsRef<Path>) -> Result<Vec<RunSummary>> {
    let out = out.as_ref();
    ensure!(!runs.is_empty(), "there is no run to report on; name a run folder");
    let read = |folder: &Path| {
        let mut run = Run::open(folder)?;
        run.catch_up(|_| Ok(())).map(|()| run)
    };
    let runs = runs.iter().map(|folder| read(folder.as_ref())).collect::<Result<Vec<_>>>()?;
    page::write(&runs, None, out)?;
    Ok(runs.iter().map(Run::summary).collect())
}

/// Writes a run's log so far as TensorBoard events, in its folder `tensorboard`.
pub fn write_tensorboard(run: impl AsRef<Path>) -> Result<()> {
    let mut run = Run::open(run.as_ref())?;
    let Some(mut events) = events::Events::open(&run.folder)? else { return Ok(()) };
    run.catch_up(|entry| events.add(entry))?;
    events.flush()
}
