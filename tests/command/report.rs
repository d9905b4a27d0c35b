//! A run's page, `mila report`, and TensorBoard events.

use std::collections::BTreeSet;

use mila::Event;
use serde_json::json;

use crate::common::{assert_close, cpu};
use crate::*;

fn text(scratch: &Scratch, name: &str) -> String {
    String::from_utf8(scratch.read(name)).unwrap()
}

/// The heights of the points of each line in the chart with this title, from the bottom.
fn heights(page: &str, title: &str) -> Vec<Vec<f64>> {
    let chart = page.split("<figcaption>").find(|chart| chart.starts_with(title)).expect(title);
    let chart = chart.split_once("</figcaption>").unwrap().1.split_once("</figure>").unwrap().0;
    let line = |line: &str| -> Vec<f64> {
        let points = line.split_once('"').unwrap().0.split(' ');
        points.map(|point| -point.split_once(',').unwrap().1.parse::<f64>().unwrap()).collect()
    };
    chart.split("<polyline points=\"").skip(1).map(line).collect()
}

/// From 0 at the least to 1 at the greatest.
fn spread(values: &[f64]) -> Vec<f64> {
    let [low, high] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).unwrap());
    values.iter().map(|value| (value - low) / (high - low)).collect()
}

#[test]
fn a_run_draws_its_log() {
    let scratch = Scratch::new();
    scratch.train("run", &[r#"model.block.mlp={"type": "moe", "experts": 3}"#]).unwrap();
    let page = text(&scratch, "run/report.html");
    let log = scratch.metrics("run");
    let logged = |key: &str| -> Vec<f64> { log.iter().filter_map(|line| line[key].as_f64()).collect() };
    for (title, keys) in
        [("Loss", &["loss", "val_loss"][..]), ("Learning rate", &["lr"]), ("Gradient norm", &["grad_norm"])]
    {
        let values: Vec<f64> = keys.iter().flat_map(|key| logged(key)).collect();
        assert_close(&spread(&heights(&page, title).concat()), &spread(&values), 0.01, title);
    }
    assert_eq!(heights(&page, "Tokens a second")[0].len(), 7, "the steps that do not validate");
    assert_eq!(page.matches("style=\"--tint:").count(), 2 * 3, "each expert of each layer");
    assert!(
        page.contains("Samples at step 10")
            && page.contains("<h4>Step 4</h4>")
            && page.contains("keep_checkpoints")
    );
    for outside in ["<script", "<link", "src=", "href=", "url(", "\"refresh\""] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn the_page_follows_a_run_as_it_trains() {
    let scratch = Scratch::new();
    let mut drawn = Vec::new();
    let watch = |event: Event<'_>| {
        let Event::Step(report) = event else { return };
        let page = text(&scratch, "run/report.html");
        assert!(page.contains("http-equiv=\"refresh\""));
        drawn.push(if page.contains("<figure>") { heights(&page, "Loss")[0].len() } else { 0 });
        if report.step == 6 {
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    };
    mila::train(&scratch.config(&["report.every_s=1"]), &scratch.options("run"), &cpu(), watch).unwrap();
    assert_eq!(drawn[6], 6);
}

#[test]
fn users_text_is_escaped() {
    const MARKUP: &str = "</pre><img src=x onerror=alert(1)>&amp;\"'";
    let scratch = Scratch::new();
    let folder = if cfg!(windows) { "a&b" } else { "<img src=y>" };
    scratch.write("text.txt", MARKUP.repeat(9));
    let changes =
        [format!("description={}", json!(MARKUP)), format!("report.prompts={}", json!([&MARKUP[6..12]]))];
    scratch.train(folder, &changes.each_ref().map(String::as_str)).unwrap();
    scratch.train("plain", &[]).unwrap();
    mila::write_report(&[scratch.path(folder), scratch.path("plain")], scratch.path("both.html")).unwrap();
    for page in [format!("{folder}/report.html"), "both.html".into()].map(|name| text(&scratch, &name)) {
        assert!(!page.contains("<img") && page.contains("&lt;img src=x onerror=alert(1)&gt;&amp;amp;"));
        assert!(page.contains("<b>&lt;img s</b>"));
    }
}

#[test]
fn samples_change_nothing_and_resume_like_the_log() {
    let scratch = Scratch::new();
    scratch.train("silent", &["report.sample_tokens=0", "data.validation=0"]).unwrap();
    scratch.train("whole", &["data.validation=0"]).unwrap();
    scratch.assert_same_run("whole", "silent");
    assert!(!scratch.path("silent/samples.jsonl").exists());
    common::assert_refused(scratch.train("endless", &["report.sample_tokens=4000000000"]), "at most 65536");

    scratch.resume("broken", &["data.validation=0"], Some(5)).unwrap();
    // As a kill leaves them: ahead of the checkpoint, and cut short.
    let whole = scratch.read("whole/samples.jsonl");
    scratch.write("broken/samples.jsonl", &whole[..whole.len() - 9]);
    scratch.resume("broken", &["data.validation=0"], None).unwrap();
    assert_eq!(
        json_lines(&text(&scratch, "broken/samples.jsonl")),
        json_lines(&text(&scratch, "whole/samples.jsonl"))
    );
}

#[test]
fn a_page_or_a_sample_that_fails_is_a_warning() {
    let scratch = Scratch::new();
    succeed(&scratch, "train tiny.json --out run --stop-after 2");
    std::fs::remove_file(scratch.path("run/report.html")).unwrap();
    scratch.write("run/report.html/in-the-way", "");
    let warnings =
        succeed(&scratch, r#"train tiny.json --out run --resume --set report.prompts=["€"]"#).stderr;
    for warning in ["report.html is not up to date", "no more samples: `report.prompts`"] {
        assert_eq!(warnings.matches(warning).count(), 1, "{warnings}");
    }
    assert_eq!(scratch.metrics("run").len(), 10);
}

#[test]
fn runs_are_compared() {
    let scratch = Scratch::new();
    scratch.train("slow", &["train.optimizer.lr=0.001"]).unwrap();
    scratch.resume("fast", &[], Some(6)).unwrap();
    // A line that is being written.
    scratch.write("fast/metrics.jsonl", text(&scratch, "fast/metrics.jsonl") + "{\"step\": 7, \"lo");
    let [slow, fast] = objects(&scratch, "report slow fast").try_into().unwrap();
    let log = scratch.metrics("slow");
    assert_eq!([&slow["loss"], &slow["val_loss"]], [&log[9]["loss"], &log[9]["val_loss"]]);
    assert_eq!(
        slow["best_val_loss"].as_f64(),
        log.iter().filter_map(|line| line["val_loss"].as_f64()).reduce(f64::min)
    );
    let time = |step: usize| log[step - 1]["elapsed_s"].as_f64().unwrap();
    let seconds = time(3) + time(7) - time(4) + time(9) - time(8);
    assert_close(&[slow["tokens_per_s"].as_f64().unwrap()], &[7.0 * 16.0 / seconds], 1e-9, "tokens a second");
    assert_eq!([&fast["steps"], &fast["planned_steps"]], [6, 10]);

    let page = text(&scratch, "report.html");
    assert_eq!(heights(&page, "Training loss").iter().map(Vec::len).collect::<Vec<_>>(), [10, 6]);
    assert!(
        page.contains("<td>train.optimizer.lr</td><td>0.001</td><td>0.02</td>")
            && !page.contains("<td>train.seed")
    );
    assert!(succeed(&scratch, "report slow fast").stdout.contains("6/10"));

    scratch.write("fast/metrics.jsonl", text(&scratch, "fast/metrics.jsonl") + "\n");
    for (line, cause) in [
        ("report nowhere", "there is no folder nowhere"),
        ("report .", "is not a run"),
        ("report slow --out text.txt", "text.txt is not a report"),
        ("report slow fast", "line 7 of fast"),
    ] {
        let refusal = outcome(&mut command(&scratch, line));
        assert!(refusal.status == Some(1) && refusal.stderr.contains(cause), "{line}: {}", refusal.stderr);
    }
}

/// CRC-32C, a bit at a time, masked as TensorFlow's records have it.
fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    let bit = |sum: u32, _| (sum >> 1) ^ ((sum & 1) * 0x82f6_3b78);
    let sum = !bytes.iter().fold(!0, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), bit));
    sum.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The messages in a run's one event file, less the time that each starts with.
fn events(scratch: &Scratch, run: &str) -> Vec<Vec<u8>> {
    let [file] = scratch.list(&format!("{run}/tensorboard")).try_into().unwrap();
    let bytes = scratch.read(&format!("{run}/tensorboard/{file}"));
    let mut messages = Vec::new();
    let mut rest = &bytes[..];
    while let Some((length, _)) = rest.split_first_chunk() {
        let (record, after) = rest.split_at(16 + u64::from_le_bytes(*length) as usize);
        let (message, checksum) = record[12..].split_last_chunk::<4>().unwrap();
        assert_eq!([&record[8..12], checksum], [masked_checksum(length), masked_checksum(message)]);
        messages.push(message[9..].to_vec());
        rest = after;
    }
    messages
}

#[test]
fn events_hold_each_step_once_however_they_were_written() {
    let scratch = Scratch::new();
    scratch.resume("run", &["report.tensorboard=true"], Some(5)).unwrap();
    scratch.resume("run", &["report.tensorboard=true"], None).unwrap();
    let live = events(&scratch, "run");
    assert_eq!(live.len(), 1 + 10 + 3, "the version, the steps and the samples");
    for line in scratch.metrics("run") {
        let step = [0x10, line["step"].as_u64().unwrap() as u8];
        let value =
            [&b"\x0a\x0aloss/train\x15"[..], &(line["loss"].as_f64().unwrap() as f32).to_le_bytes()].concat();
        assert!(live.iter().any(|event| event.starts_with(&step) && event.windows(value.len()).any(|part| part == value)));
    }
    succeed(&scratch, "report run --tensorboard");
    assert_eq!(BTreeSet::from_iter(events(&scratch, "run")), BTreeSet::from_iter(live));
}

/// TensorBoard's loader follows one file, and forgets the steps from that of a session's start on.
#[test]
fn a_resumed_run_adds_to_its_events_and_takes_back_the_steps_that_it_repeats() {
    let scratch = Scratch::new();
    let changes = ["report.tensorboard=true", "train.checkpoint_every=3"];
    scratch.resume("run", &changes, Some(7)).unwrap();
    let [(file, before)] = Vec::from_iter(scratch.snapshot("run/tensorboard")).try_into().unwrap();
    // As a kill leaves it: ahead of the checkpoint.
    std::fs::remove_dir_all(scratch.path("run/checkpoints/step-00000007")).unwrap();
    scratch.resume("run", &changes, None).unwrap();
    assert!(scratch.snapshot("run/tensorboard")[&file].starts_with(&before));

    let mut steps = Vec::new();
    for event in events(&scratch, "run") {
        match event[..] {
            [0x10, from, 0x3a, 2, 8, 1] => steps.retain(|&step| step < from),
            [0x10, step, ..] if event.windows(10).any(|tag| tag == b"loss/train") => steps.push(step),
            _ => {}
        }
    }
    assert_eq!(steps, Vec::from_iter(1..=10));
}
