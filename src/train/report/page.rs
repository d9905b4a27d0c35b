//! Filling in the page's template, which escapes all that it is given.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use minijinja::{Environment, UndefinedBehavior};
use serde_json::{Map, Value, json};

use super::axis::number;
use super::chart::{Chart, Scale};
use super::run::{Metric, Run};
use crate::io::files;
use crate::io::show::show_duration;
use crate::train::metrics::VALIDATION_PREFIX;

/// What every page starts with.
const OPENING: &str = "<!doctype html><!-- mila report -->";

fn charts(runs: &[Run]) -> Vec<Chart> {
    let loss_scale = Scale::LogPast(3.0);
    let plain = Scale::LogPast(20.0);
    let mut charts = Vec::new();
    let mut draw =
        |title: &str, metrics: &[Metric], scale| charts.extend(Chart::new(title, metrics, scale, runs));
    // A chart's lines are either training and validation, or the runs.
    if runs.len() == 1 {
        draw("Loss", &[Metric::Loss, Metric::ValLoss], loss_scale);
    } else {
        draw("Training loss", &[Metric::Loss], loss_scale);
        draw("Validation loss", &[Metric::ValLoss], loss_scale);
    }
    let mut drawn = HashSet::new();
    for name in runs.iter().flat_map(|run| &run.names).filter(|name| drawn.insert(*name)) {
        let val_name = format!("{VALIDATION_PREFIX}{name}");
        let training = Metric::Named(name.clone());
        let validation = Metric::Named(val_name.clone());
        if runs.len() == 1 && runs[0].series(&training).is_some() {
            draw(name, &[training, validation], plain);
        } else {
            draw(name, &[training], plain);
            draw(&val_name, &[validation], plain);
        }
    }
    draw("Learning rate", &[Metric::LearningRate], Scale::FromZero);
    draw("Gradient norm", &[Metric::GradNorm], plain);
    draw("Tokens a second", &[Metric::Speed], Scale::FromZero);
    draw("Busiest expert's load, over an even one", &[Metric::Busiest], plain);
    draw("Routers' balance loss", &[Metric::Balance], plain);
    charts
}

/// Each value within `value` under its dotted key.
fn flatten(key: &str, value: &Value, flat: &mut Map<String, Value>) {
    match value.as_object() {
        Some(object) => {
            for (part, value) in object {
                flatten(&format!("{key}.{part}"), value, flat);
            }
        }
        None => drop(flat.insert(key.trim_start_matches('.').into(), value.to_string().into())),
    }
}

/// The keys in which the runs' configs differ, with each run's value.
fn differences(runs: &[Run]) -> Vec<Value> {
    let mut flat = vec![Map::new(); runs.len()];
    for (run, flat) in runs.iter().zip(&mut flat) {
        flatten("", &run.config, flat);
    }
    let keys: Map<_, _> = flat.iter().flatten().map(|(key, _)| (key.clone(), Value::Null)).collect();
    let differing = keys.keys().filter(|&key| flat.iter().any(|own| own.get(key) != flat[0].get(key)));
    differing.map(|key| json!([key, flat.iter().map(|own| own.get(key)).collect::<Vec<_>>()])).collect()
}

fn describe(run: &Run) -> Result<Value> {
    let summary = run.summary();
    let metrics = [summary.loss, summary.val_loss, summary.best_val_loss, summary.tokens_per_s];
    let layer = |shares: &Vec<f64>| -> Value {
        let cell = |share: &f64| {
            // How far it is from an even share: none at all and twice that are the extremes.
            let excess = (share * shares.len() as f64 - 1.0).clamp(-1.0, 1.0);
            json!({ "percent": format!("{:.1}", 100.0 * share), "over": excess > 0.0, "tint": (70.0 * excess.abs()).round() })
        };
        shares.iter().map(cell).collect()
    };
    let report = &run.config["report"];
    let lacks_prompts = summary.val_loss.is_some()
        && report["prompts"][0].is_null()
        && report["quote_data"] != true
        && report["sample_tokens"] != 0;
    Ok(json!({
        "lacks_prompts": lacks_prompts,
        "name": summary.run, "steps": summary.steps, "planned": summary.planned_steps,
        "metrics": metrics.map(|metric| metric.map(number)), "time": show_duration(summary.elapsed_s),
        "description": run.config["description"], "config": serde_json::to_string_pretty(&run.config)?,
        "experts": run.expert_load.iter().map(layer).collect::<Vec<_>>(),
        "samples": run.samples.chunk_by(|a, b| a.step == b.step).rev().collect::<Vec<_>>(),
    }))
}

/// With `reload_s`, a browser reads the page again that often.
pub(super) fn write(runs: &[Run], reload_s: Option<u64>, out: &Path) -> Result<()> {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.add_template("style.css", include_str!("style.css"))?;
    templates.add_template("page.html", include_str!("page.html"))?;
    let page = templates.get_template("page.html")?.render(json!({
        "runs": runs.iter().map(describe).collect::<Result<Vec<_>>>()?,
        "charts": charts(runs), "differences": differences(runs), "reload_s": reload_s,
    }))?;
    ensure!(
        !out.exists() || files::read_text(out).is_ok_and(|text| text.starts_with(OPENING)),
        "{} is not a report, and mila overwrites nothing else; move it, or choose another file",
        out.display()
    );
    files::write_atomically(out, |out| Ok(writeln!(out, "{OPENING}\n{page}")?))
}
