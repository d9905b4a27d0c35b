//! `mila prepare`, the cache of tokens, and training on records.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::common::runs::{Scratch, TEXT};
use crate::common::{assert_close, root};
use crate::{object, succeed};

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn much_text_is_tokenized_once_until_it_or_its_tokenizer_changes() {
    let scratch = Scratch::new();
    let text = TEXT.repeat(15_000);
    scratch.write("text.txt", &text);
    let tokenizes = |line: &str| {
        let said = succeed(&scratch, &format!("{line} --set data.validation=0.001")).stderr;
        assert!(said.contains("tokenized") != said.contains("using the tokens in"), "{said}");
        said.contains("tokenized")
    };
    assert!(tokenizes("train tiny.json --out run --stop-after 4"));
    assert!(!tokenizes("train tiny.json --out run --resume"));
    scratch.write("moved.txt", &text);
    assert!(!tokenizes("prepare tiny.json --data moved.txt"));

    let entry = object(&scratch, "prepare tiny.json --set data.validation=0.001");
    assert_eq!([&entry["tokens"], &entry["val_tokens"], &entry["vocab"]], [1_108_890, 1110, 24]);
    let entry = scratch.path(entry["out"].as_str().unwrap());
    for lost in ["train-00000.marks", "tokenizer.json", "mila-tokens.json"] {
        fs::remove_file(entry.join(lost)).unwrap();
        assert!(tokenizes("prepare tiny.json"), "{lost}");
    }
    assert!(!tokenizes("train tiny.json --out whole"));
    scratch.assert_same_run("run", "whole");

    assert!(tokenizes("prepare tiny.json --set tokenizer=byte") && entry.exists());
    let long_ago = SystemTime::now() - Duration::from_secs(31 * 24 * 3600);
    fs::File::open(&entry).unwrap().set_modified(long_ago).unwrap();
    scratch.write("text.txt", text.replacen("cat", "act", 1));
    assert!(tokenizes("prepare tiny.json") && !entry.exists());
}

#[test]
fn a_prepared_folder_trains_as_its_data_does_whatever_the_threads() {
    let scratch = Scratch::new();
    let pairs =
        (0..9000).map(|n| json!({"prompt": format!("twice {n} is"), "completion": format!(" {}", 2 * n)}));
    scratch.write("a.jsonl", lines(pairs));
    let config = "tiny.json --set tokenizer=bpe --set tokenizer.vocab=270 --set data.validation=0.01";
    for threads in [1, 3] {
        succeed(&scratch, &format!("prepare {config} --data a.jsonl --out by-{threads} --threads {threads}"));
    }
    for name in scratch.list("by-1") {
        assert!(scratch.read(&format!("by-1/{name}")) == scratch.read(&format!("by-3/{name}")), "{name}");
    }
    let train = format!("train {config} --set train.mask_documents=true --set train.sequence=30");
    let trained = object(&scratch, &format!("{train} --data a.jsonl --out direct"));
    succeed(&scratch, &format!("{train} --data by-3 --out prepared --stop-after 7"));
    succeed(&scratch, &format!("{train} --data by-3 --out prepared --resume"));
    scratch.assert_same_run("prepared", "direct");
    assert_eq!(object(&scratch, "eval direct --data by-1/validation-*.bin")["loss"], trained["val_loss"]);

    let mut within = crate::command(&scratch, "eval ../direct --data validation-00000.bin");
    let within = crate::outcome(within.current_dir(scratch.path("by-1")));
    assert_eq!(within.status, Some(0), "{}", within.stderr);

    succeed(&scratch, "train tiny.json --set tokenizer=byte --out other");
    for data in ["by-1", "by-1/validation-*.bin"] {
        let refused = crate::outcome(&mut crate::command(&scratch, &format!("eval other --data {data}")));
        assert!(refused.stderr.contains("another tokenizer"), "{data}: {}", refused.stderr);
    }
}

#[test]
fn a_run_within_its_own_data_is_not_read() {
    let scratch = Scratch::new();
    let stopped = succeed(&scratch, "train tiny.json --data . --out run --stop-after 5");
    assert!(stopped.stderr.contains("5 of 10 steps"), "{}", stopped.stderr);
    succeed(&scratch, "train tiny.json --data . --out run --resume");
    succeed(&scratch, "train tiny.json --data . --out whole");
    scratch.assert_same_run("run", "whole");
}

/// The loss of each record alone is the reference, and that of an answer follows from two plain texts.
#[test]
fn the_loss_covers_answers_and_records_stay_apart_with_or_without_a_mask() {
    let scratch = Scratch::new();
    let model =
        "--set model.embedding=embedding --set model.block.attention.rope=true --set train.sequence=32";
    succeed(&scratch, &format!("train tiny.json {model} --out plain"));
    succeed(&scratch, &format!("train tiny.json {model} --set train.mask_documents=true --out masked"));
    let sum = |run: &str, contents: String| {
        scratch.write("probe", contents);
        let result = object(&scratch, &format!("eval {run} --data probe"));
        let tokens = result["tokens"].as_f64().unwrap();
        [result["loss"].as_f64().unwrap() * tokens, tokens]
    };
    let pairs = [("the cat", " sat"), ("a bird", " was by")];
    let mut expected = [0.0; 2];
    for (prompt, completion) in pairs {
        let [whole, asked] =
            [format!("{prompt}{completion}\n"), prompt.into()].map(|text| sum("masked", text));
        expected = [0, 1].map(|at| expected[at] + whole[at] - asked[at]);
    }
    let records =
        lines(pairs.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion})));
    for run in ["plain", "masked"] {
        assert_close(&sum(run, records.clone()), &expected, 1e-5, run);
    }
}

#[test]
fn a_mask_keeps_the_documents_of_a_stream_apart() {
    let scratch = Scratch::new();
    let model = "--set tokenizer=bpe --set model.embedding=embedding --set model.block.attention.rope=true";
    succeed(&scratch, &format!("train tiny.json {model} --out plain"));
    succeed(&scratch, &format!("train tiny.json {model} --set train.mask_documents=true --out masked"));
    // Within one document the two runs are the same, so only the mask sets them apart.
    assert!(scratch.read("plain/model.safetensors") == scratch.read("masked/model.safetensors"));
    let second_document = |run: &str, first: &str| {
        let total = |text: String| {
            scratch.write("probe.txt", text);
            let result = object(&scratch, &format!("eval {run} --data probe.txt"));
            result["loss"].as_f64().unwrap() * result["tokens"].as_f64().unwrap()
        };
        total(format!("{first}<|endoftext|>xyz")) - total(format!("{first}<|endoftext|>x"))
    };
    let [plain, masked] =
        ["plain", "masked"].map(|run| second_document(run, "q") - second_document(run, "zz"));
    assert!(masked.abs() < 1e-5 && plain.abs() > 1e-3, "{plain}, {masked}");
}

#[test]
fn a_new_model_learns_the_answers_of_chats_and_where_they_end() {
    let scratch = Scratch::new();
    let chat = |[ask, say]: [&str; 2]| json!({"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": say}]});
    scratch.write("a.jsonl", lines([["cat", "mew"], ["dog", "woof"]].map(chat)).repeat(9));
    let sizes = "--set train.steps=150 --set train.batch=4 --set train.sequence=32 --set train.eval_every=0";
    let model = "--set tokenizer=bpe --set model.width=24 --set train.optimizer.lr=0.003 --set report.quote_data=true";
    let trained = succeed(&scratch, &format!("train tiny.json --data a.jsonl --out run {sizes} {model}"));
    assert!(scratch.metrics("run")[149]["val_loss"].as_f64().unwrap() < 0.5);
    assert!(trained.stdout.contains("A sample:\n\nuser:\ndog\nassistant:\nwoof"), "{}", trained.stdout);
    assert!(!trained.stdout.contains("<|endoftext|>") && trained.stderr.contains("mila chat run"));
    for (ask, say) in [("cat", "mew"), ("dog", "woof")] {
        scratch.write("asked", ask);
        let mut chat = crate::command(&scratch, "chat run --temperature 0");
        let said = crate::outcome(chat.stdin(fs::File::open(scratch.path("asked")).unwrap()));
        assert_eq!(said.stdout.trim(), say, "{}", said.stderr);
    }
}

#[cfg(unix)]
#[test]
fn data_may_come_through_a_pipe() {
    let scratch = Scratch::new();
    let mut cat = std::process::Command::new("cat");
    let mut cat = cat.arg(scratch.path("text.txt")).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut train = crate::command(&scratch, "train tiny.json --data /dev/stdin --out piped");
    assert_eq!(crate::outcome(train.stdin(cat.stdout.take().unwrap())).status, Some(0));
    cat.wait().unwrap();
    succeed(&scratch, "train tiny.json --out run");
    scratch.assert_same_run("piped", "run");
}

#[test]
fn the_published_schema_is_current() {
    let published = fs::read_to_string(root().join("config.schema.json")).unwrap();
    let is_current = succeed(&Scratch::new(), "schema").stdout == published.replace("\r\n", "\n");
    assert!(is_current, "a config key has changed; run `cargo run -- schema > config.schema.json`");
}

#[test]
fn damaged_tokens_are_made_again_in_the_cache_and_refused_in_a_folder() {
    let scratch = Scratch::new();
    scratch.write("text.txt", TEXT.repeat(15_000));
    let zero_a_part = |file: &str| {
        let mut bytes = scratch.read(file);
        let middle = bytes.len() / 2;
        bytes[middle..middle + 100].fill(0);
        scratch.write(file, bytes);
    };
    let cached = object(&scratch, "prepare tiny.json")["out"].as_str().unwrap().to_owned();
    let whole = scratch.snapshot(&cached);
    zero_a_part(&format!("{cached}/train-00000.bin"));
    succeed(&scratch, "train tiny.json --stop-after 1");
    assert!(scratch.snapshot(&cached) == whole);

    succeed(&scratch, "prepare tiny.json --out tokens");
    zero_a_part("tokens/train-00000.bin");
    let said = crate::common::command::fail(&scratch, "train tiny.json --data tokens");
    assert!(said.contains("train-00000.bin does not match its checksum"), "{said}");
}
