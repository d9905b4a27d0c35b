//! `mila gradcheck`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use mila_core::Device;

use super::output::{Output, print};
use crate::app::config::Config;
use mila_nn::gradcheck;

#[derive(Args)]
pub(super) struct Gradcheck {
    /// A JSON file or a recipe, whose architecture is checked at a small size [default: all that is built in]
    config: Option<PathBuf>,
}

impl Gradcheck {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let checks = match self.config {
            Some(config) => gradcheck::model(&Config::load(config, &[])?.model, device)?,
            None => gradcheck::suite(device)?,
        };
        let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0).max("check".len());
        if !output.json {
            print(&format!("{:width$}  elements  max error  result\n", "check"))?;
        }
        for check in &checks {
            output.result(check, || {
                let verdict = if check.passed { "ok".into() } else { format!("FAILED in {}", check.worst) };
                format!("{:width$}  {:8}  {:9.1e}  {verdict}", check.name, check.elements, check.max_error)
            })?;
        }
        let failed = checks.iter().filter(|check| !check.passed).count();
        ensure!(
            failed == 0,
            "{failed} of {} checks are off by more than {:e}",
            checks.len(),
            gradcheck::TOLERANCE
        );
        Ok(())
    }
}
