//! `mila train`

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::common::root;
use crate::common::runs::{Scratch, TEXT};
use crate::{command, object, outcome, succeed};

/// Makes a recipe quick.
const BRIEF: &str = "--set train.steps=2 --set train.batch=1 --set train.sequence=16 --set model.layers=1";

#[test]
fn results_go_to_standard_output_and_plain_progress_to_standard_error() {
    let scratch = Scratch::new();
    let run = succeed(&scratch, "train tiny.json");
    assert!(run.stdout.starts_with("Trained 10 steps"), "{}", run.stdout);
    let sample = run.stdout.split_once("A sample:\n\n").unwrap().1;
    assert!(sample.len() > 100 && sample.chars().all(|character| TEXT.contains(character)), "{sample}");
    let last = run.stderr.lines().find(|line| line.starts_with("step 10/10")).unwrap();
    assert!(["loss", "val_loss", "tokens/s", "left"].iter().all(|part| last.contains(part)), "{last}");
    assert!(!run.stderr.contains(['\r', '\x1b']));

    let summary = object(&scratch, "train tiny.json --threads 3");
    let log = scratch.metrics("runs/2");
    // The two tables, two blocks of two norms, attention and an MLP, and the final norm.
    let parameters = (24 + 8) * 12 + 2 * (2 * 24 + 13 * 36 + 13 * 12 + 13 * 14 + 15 * 12) + 24;
    assert_eq!([&summary["steps"], &summary["parameters"]], [10, parameters]);
    assert_eq!([&summary["val_loss"], &summary["elapsed_s"]], [&log[9]["val_loss"], &log[9]["elapsed_s"]]);
    scratch.assert_same_run("runs/1", summary["out"].as_str().unwrap());
}

#[test]
fn a_stopped_or_killed_run_resumes() {
    let scratch = Scratch::new();
    let train = "train tiny.json --set train.steps=30 --set train.checkpoint_every=1";
    object(&scratch, &format!("{train} --out whole"));
    assert_eq!(object(&scratch, &format!("{train} --out run --stop-after 7"))["steps"], 7);

    // Wherever the kill lands, the end must be the same.
    let resume = format!("{train} --out run --resume");
    let mut child = command(&scratch, &resume).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step 12/30")));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(object(&scratch, &resume)["steps"], 30);
    scratch.assert_same_run("run", "whole");
}

#[test]
fn data_flags_replace_the_configs_data_and_init_its_model() {
    let scratch = Scratch::new();
    scratch.write("more/a.txt", "xy".repeat(20));
    scratch.write("z.md", "z".repeat(20));
    scratch.write("configs/tiny.json", scratch.read("tiny.json"));
    let base = object(&scratch, "train configs/tiny.json --data more --data *.md --out base");
    assert_eq!(mila::Tokenizer::load(scratch.path("base")).unwrap().encode("xyz").unwrap(), [0, 1, 2]);

    scratch.write("tune.json", json!({"train": {"steps": 3, "sequence": 4}}).to_string());
    let tuned = object(&scratch, "train tune.json --init base --data z.md --out tuned");
    assert_eq!([&tuned["steps"], &tuned["parameters"]], [&json!(3), &base["parameters"]]);
}

#[test]
fn quickstart_learns_a_checkout_and_elsewhere_asks_for_data() {
    let scratch = Scratch::new();
    let inside = outcome(
        command(&scratch, &format!("train quickstart {BRIEF} --out"))
            .arg(scratch.path("own"))
            .current_dir(root()),
    );
    assert!(
        inside.status == Some(0) && inside.stdout.contains("A sample:\n\n"),
        "{}{}",
        inside.stdout,
        inside.stderr
    );

    let outside = outcome(&mut command(&scratch, "train quickstart"));
    assert!(outside.status == Some(1) && outside.stderr.contains("pass --data PATH"), "{}", outside.stderr);
    assert_eq!(object(&scratch, &format!("train quickstart {BRIEF} --data text.txt"))["steps"], 2);
}

#[cfg(feature = "download")]
#[test]
fn a_url_is_fetched_once_and_checked() {
    use std::io::Write;

    use sha2::{Digest, Sha256};

    let scratch = Scratch::new();
    let text = TEXT.repeat(2);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/text", listener.local_addr().unwrap());
    let sha256 = format!("{:x}", Sha256::digest(&text));
    // It answers twice, and is then gone.
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten().take(2) {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{text}", text.len()).unwrap();
        }
    });
    let train =
        |sha256: &str| format!("train tiny.json --set data.train={}", json!({"url": url, "sha256": sha256}));
    let wrong = outcome(&mut command(&scratch, &train(&"0".repeat(64))));
    assert!(wrong.status == Some(1) && wrong.stderr.contains(&sha256), "{}", wrong.stderr);

    assert!(succeed(&scratch, &train(&sha256)).stderr.contains("fetching"));
    assert!(!succeed(&scratch, &train(&sha256)).stderr.contains("fetching"));
    object(&scratch, "train tiny.json --out local");
    scratch.assert_same_run("runs/2", "local");
}
