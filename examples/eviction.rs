//! Frees a model's weights between uses: `cargo run --release --example eviction -- MODEL`.

use std::time::Instant;

use anyhow::Context;
use mila::prelude::*;
use mila::{LanguageModel, Result, Sampling};

/// The process's resident memory, as Linux reports it.
fn resident() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next())?;
    Some(format!("{:.0} MB", kilobytes.parse::<f64>().ok()? * 1024e-6))
}

fn main() -> Result<()> {
    let source = std::env::args().nth(1).context("give a model: a folder or a hub name")?;
    let mut one_token = Sampling::default();
    one_token.max_tokens = 1;
    let mut since = Instant::now();
    let mut report = |stage: &str, model: &LanguageModel| {
        let weights = model.model().resident_bytes() / 1_000_000;
        let process = resident().unwrap_or("?".into());
        println!(
            "{stage:10} {:.2} s  weights {weights} MB  process {process}",
            since.elapsed().as_secs_f64()
        );
        since = Instant::now();
    };

    let mut model = LanguageModel::open(source, &mila::default_device()?)?;
    model.generate(&[vec![1]], &one_token, |_, _| Ok(()))?;
    report("used", &model);
    model.model().evict_weights();
    report("evicted", &model);
    model.generate(&[vec![1]], &one_token, |_, _| Ok(()))?;
    report("used again", &model);
    Ok(())
}
