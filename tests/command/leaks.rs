//! No URL's secret and no training record gets into a page, a log or an export unasked.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::*;

/// The files under `folder` that hold `secret`.
fn holders(scratch: &Scratch, folder: &str, secret: &str) -> Vec<String> {
    fn visit(path: &Path, secret: &str, found: &mut Vec<String>) {
        if path.is_dir() {
            for entry in path.read_dir().unwrap() {
                visit(&entry.unwrap().path(), secret, found);
            }
        } else if String::from_utf8_lossy(&fs::read(path).unwrap()).contains(secret) {
            found.push(path.extension().unwrap().to_string_lossy().into());
        }
    }
    let mut found = Vec::new();
    visit(&scratch.path(folder), secret, &mut found);
    found.sort();
    found
}

fn edit_config(scratch: &Scratch, run: &str, edit: impl FnOnce(&mut Value)) {
    let path = format!("{run}/config.json");
    let mut config = serde_json::from_slice(&scratch.read(&path)).unwrap();
    edit(&mut config);
    scratch.write(&path, config.to_string());
}

#[cfg(feature = "download")]
#[test]
fn a_urls_secrets_reach_its_server_alone() {
    use std::io::{BufRead, BufReader, Write};

    use sha2::{Digest, Sha256};

    let scratch = Scratch::new();
    let text = common::runs::TEXT.repeat(2);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let place = format!("{}/a.txt", listener.local_addr().unwrap());
    let url = format!("http://SECRET:SECRET@{place}?token=SECRET#SECRET");
    let source = json!({"url": url, "sha256": format!("{:x}", Sha256::digest(&text))});
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = String::from_iter(
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let is_whole = head.contains("?token=SECRET ") && head.contains("Basic U0VDUkVUOlNFQ1JFVA==");
            let status = if is_whole { 200 } else { 403 };
            let _ = write!(client, "HTTP/1.1 {status} Said\r\nContent-Length: {}\r\n\r\n{text}", text.len());
        }
    });
    let run = |line: &str, status: i32| {
        let ran = outcome(&mut command(&scratch, line));
        let said = ran.stdout + &ran.stderr;
        assert!(ran.status == Some(status) && !said.contains("SECRET"), "{line}: {said}");
        said
    };
    let given = format!(
        "tiny.json --set data.train={source} --set data.validation=[{source}] --set tokenizer=byte --set model.block.mlp.activation=gelu_tanh"
    );
    let train = format!("train {given} --set report.tensorboard=true --out run --resume");
    assert!(run(&format!("{train} --stop-after 2"), 0).contains(&format!("fetching http://{place}\n")));
    // The hash finds the file in the cache. Without that, it takes the whole URL again.
    let by_its_own_config = "train run/config.json --out run --resume";
    run(&format!("{by_its_own_config} --stop-after 4"), 0);
    fs::remove_dir_all(scratch.path("cache")).unwrap();
    assert!(run(by_its_own_config, 1).contains("give it whole"));
    run(&train, 0);
    run(&format!("prepare {given} --out tokens"), 0);
    assert!(holders(&scratch, "", "SECRET").is_empty());

    // As the first release wrote it.
    edit_config(&scratch, "run", |config| config["data"]["train"][0] = source.clone());
    for format in ["mila", "hf", "gguf"] {
        run(&format!("export run --format {format} --out out.{format}"), 0);
    }
    run("report run run --out both.html", 0);
    assert_eq!(holders(&scratch, "", "SECRET"), ["json"]);

    for (line, status) in [
        ("train tiny.json --data URL", 1),
        ("train tiny.json --set data.train=URL", 1),
        ("train tiny.json --set data.validation=URL", 1),
        ("eval run --data URL", 1),
        ("generate URL --prompt a", 1),
        ("train tiny.json URL", 2),
    ] {
        run(&line.replace("URL", &url), status);
    }
}

#[test]
fn the_data_is_quoted_only_if_that_is_asked_for() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", format!("{}\n", json!({"prompt": "PRIVATE?", "completion": "yes"})).repeat(20));
    scratch.write("a.txt", "PRIVATE ".repeat(99));
    for (data, blank_samples) in [("a.jsonl", false), ("a.txt", true)] {
        let train = |out: &str, changes: &str| {
            let sizes = "--set tokenizer=byte --set train.sequence=64 --set report.tensorboard=true";
            let said =
                succeed(&scratch, &format!("train tiny.json --data {data} --out {out} {sizes} {changes}"));
            assert!(!said.stderr.contains("PRIVATE"));
            assert_eq!(said.stdout.contains("PRIVATE"), changes.contains("quote_data"), "{}", said.stdout);
            holders(&scratch, out, "PRIVATE")
        };
        let [plain, asked] = ["plain", "asked"].map(|name| format!("{data}-{name}"));
        assert!(train(&plain, "").is_empty());
        let page = String::from_utf8(scratch.read(&format!("{plain}/report.html"))).unwrap();
        assert_eq!(
            [page.contains("Samples at"), page.contains("For samples, set")],
            [blank_samples, !blank_samples]
        );
        assert_eq!(train(&asked, "--set report.quote_data=true"), ["html", "jsonl", "mila"]);

        // The first release took such samples unasked.
        edit_config(&scratch, &asked, |config| config["report"] = json!({"prompts": []}));
        succeed(&scratch, &format!("report {asked} --out {asked}.html"));
        assert!(holders(&scratch, &format!("{asked}.html"), "PRIVATE").is_empty());
    }
}
