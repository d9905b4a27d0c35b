//! Filling in the page's template, which escapes all that it is given.

use std::path::Path;

use anyhow::{Result, ensure};
use minijinja::{Environment, UndefinedBehavior};
use serde_json::{Map, Value, json};

use super::axis::number;
use super::chart::{Chart, Scale};
use super::run::{Figure, Run};
use crate::io::files;
use crate::io::show::show_duration;

/// What every page starts with.
const OPENING: &str = "<!doctype html><!-- mila report -->";

fn charts(runs: &[Run]) -> Vec<Chart> {
    let losses = Scale::LogPast(3.0);
    let plain = Scale::LogPast(20.0);
    let loss: &[_] = match runs {
        [_] => &[("Loss", &[Figure::Loss, Figure::Validation][..], losses)],
        _ => &[
            ("Training loss", &[Figure::Loss][..], losses),
            ("Validation loss", &[Figure::Validation], losses),
        ],
    };
    let others = [
        ("Learning rate", &[Figure::Rate][..], Scale::FromZero),
        ("Gradient norm", &[Figure::GradNorm], plain),
        ("Tokens a second", &[Figure::Speed], Scale::FromZero),
        ("Busiest expert's load, over an even one", &[Figure::Busiest], plain),
        ("Routers' balance loss", &[Figure::Balance], plain),
    ];
    let all = loss.iter().chain(&others);
    all.filter_map(|&(title, figures, scale)| Chart::new(title, figures, scale, runs)).collect()
}

/// Each value within `value` under its dotted key.
fn flatten(key: &str, value: &Value, flat: &mut Map<String, Value>) {
    match value.as_object() {
        Some(object) => {
            object.iter().for_each(|(part, value)| flatten(&format!("{key}.{part}"), value, flat))
        }
        None => drop(flat.insert(key.trim_start_matches('.').into(), value.to_string().into())),
    }
}

/// The keys in which the runs' configs differ, with each run's value.
fn differences(runs: &[Run]) -> Vec<Value> {
    let mut flat = vec![Map::new(); runs.len()];
    runs.iter().zip(&mut flat).for_each(|(run, flat)| flatten("", &run.config, flat));
    let keys: Map<_, _> = flat.iter().flatten().map(|(key, _)| (key.clone(), Value::Null)).collect();
    let differing = keys.keys().filter(|&key| flat.iter().any(|own| own.get(key) != flat[0].get(key)));
    differing.map(|key| json!([key, flat.iter().map(|own| own.get(key)).collect::<Vec<_>>()])).collect()
}

fn describe(run: &Run) -> Result<Value> {
    let summary = run.summary();
    let figures = [summary.loss, summary.val_loss, summary.best_val_loss, summary.tokens_per_s];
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
        "figures": figures.map(|figure| figure.map(number)), "time": show_duration(summary.elapsed_s),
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
