//! Folders that earlier versions wrote still work. The samples are never regenerated.

use mila::{Config, DataSource, LanguageModel, PrepareOptions, Result, Sampling, Trained};
use serde_json::json;

use crate::common::runs::{Scratch, copy_folder};
use crate::common::*;

/// A scratch folder with a copy of the sample in `run`.
fn with_sample(name: &str) -> Scratch {
    let scratch = Scratch::new();
    copy_folder(&root().join("tests/fixtures/formats").join(name), &scratch.path("run"));
    scratch
}

/// Carries `run` on by its own config, with `data` in place of the file that it names.
fn resume(scratch: &Scratch, data: &str, stop_after: Option<u64>) -> Result<Trained> {
    scratch.write("data", data);
    let mut config = Config::load(scratch.path("run/config.json"), &[])?;
    let mut options = scratch.options("run");
    config.data.train = vec![DataSource::Path(scratch.path("data"))];
    options.resume = true;
    options.stop_after = stop_after;
    mila::train(&config, &options, &cpu(), |_| {})
}

/// Each sample was stopped two steps before its end.
struct Sample {
    name: &'static str,
    stopped_at: usize,
    data: String,
    /// A text, and its loss in windows of the given length.
    probe: (&'static str, usize, f64),
    resumed: Resumed,
}

enum Resumed {
    /// The losses of the two steps, and the validation loss after them.
    Stream([f64; 3]),
    /// The validation loss before them. Records go on in another order, so the steps' own losses differ.
    Records(f64),
}

/// The losses are those of the version that wrote the samples.
fn samples() -> [Sample; 3] {
    let chat = |[ask, say]: [&str; 2]| {
        format!(
            "{}\n",
            json!({"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": say}]})
        )
    };
    [
        Sample {
            name: "version-1",
            stopped_at: 6,
            data: "abcabd".repeat(10),
            probe: ("abcabdabc", 6, 1.2894315),
            resumed: Resumed::Stream([1.3748501, 1.4055357, 1.2972035]),
        },
        Sample {
            name: "version-1-moe",
            stopped_at: 3,
            data: "the cat sat. ".repeat(12),
            probe: ("the cat sat", 8, 5.1495834),
            resumed: Resumed::Stream([5.0803856, 4.8929033, 4.8477705]),
        },
        Sample {
            name: "version-1-lora",
            stopped_at: 3,
            data: [["cat", "sat"], ["the", "cat"]].map(chat).concat().repeat(4),
            probe: ("the cat sat", 8, 5.42374),
            resumed: Resumed::Records(6.2916663),
        },
    ]
}

#[test]
fn runs_of_version_1_open_report_and_resume() -> Result<()> {
    for Sample { name, stopped_at, data, probe: (text, sequence, loss), resumed } in samples() {
        let scratch = with_sample(name);
        for folder in ["run", &format!("run/checkpoints/step-{stopped_at:08}")] {
            let mut model = LanguageModel::open(scratch.path(folder), &cpu())?;
            if name == "version-1" {
                assert_eq!(model.complete("abc", &Sampling::greedy(2))?, "cc");
            }
            let result = model.evaluate(&model.encode(text)?.into(), Some(sequence))?;
            assert_close(&[result.loss], &[loss], 1e-5, &format!("{name}: {folder}"));
        }

        let summary = mila::write_report(&[scratch.path("run")], scratch.path("page.html"))?.remove(0);
        let last = scratch.metrics("run").remove(stopped_at - 1);
        assert_eq!(
            (summary.steps, summary.loss, summary.val_loss),
            (stopped_at as u64, last["loss"].as_f64(), last["val_loss"].as_f64())
        );

        let [before, after] = [Some(stopped_at as u64), None]
            .map(|stop| resume(&scratch, &data, stop).unwrap().val_loss.unwrap());
        let lines = scratch.metrics("run").split_off(stopped_at);
        let losses = [0, 1].map(|step| lines[step]["loss"].as_f64().unwrap());
        match resumed {
            Resumed::Stream(expected) => assert_close(&[losses[0], losses[1], after], &expected, 1e-5, name),
            Resumed::Records(expected) => {
                assert_close(&[before], &[expected], 1e-5, name);
                assert!(after < before, "{name}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_dpo_run_resumes_with_the_reference_that_it_stored() -> Result<()> {
    let scratch = with_sample("version-1-dpo");
    let pairs = [["ab", "cab", "dd"], ["ba", "cb", "dad"], ["aab", "cc", "d"], ["b", "ca", "bd"]];
    let lines = |times| {
        pairs.map(|[prompt, chosen, rejected]| {
            format!("{}\n", json!({"prompt": prompt.repeat(times), "chosen": chosen, "rejected": rejected}))
        })
    };
    let stored = scratch.read("run/checkpoints/step-00000003/objective.safetensors");
    let val_loss = resume(&scratch, &[1, 2].map(lines).concat().concat(), None)?.val_loss.unwrap();
    let [fourth, fifth] = [3, 4].map(|step| scratch.metrics("run")[step]["loss"].as_f64().unwrap());
    assert_close(&[fourth, fifth, val_loss], &[0.6294724, 0.5629076, 0.5484728], 1e-5, "losses");
    // A pair whose key had changed would have been added.
    assert!(scratch.read("run/checkpoints/step-00000005/objective.safetensors") == stored);
    Ok(())
}

/// Makes a copied file claim the next version.
fn raise_version(scratch: &Scratch, name: &str) {
    let text = String::from_utf8(scratch.read(name)).unwrap();
    scratch.write(name, text.replace(r#""format_version": 1"#, r#""format_version": 2, "novelty": 1"#));
}

const LATER: &str = "it has format version 2, and this mila reads up to 1; upgrade mila";

#[test]
fn a_run_of_a_later_version_is_refused_and_left_as_it_is() {
    let scratch = with_sample("version-1");
    let [run, checkpoint] = ["run", "run/checkpoints/step-00000006"].map(|name| scratch.path(name));
    raise_version(&scratch, "run/config.json");
    raise_version(&scratch, "run/checkpoints/step-00000006/config.json");
    let state = || (scratch.list("run"), scratch.read("run/config.json"), scratch.read("run/metrics.jsonl"));
    let before = state();
    let mut options = PrepareOptions::default();
    options.init = Some(run.clone());

    assert_refused(LanguageModel::open(&run, &cpu()), LATER);
    assert_refused(LanguageModel::open(checkpoint, &cpu()), LATER);
    assert_refused(scratch.resume("run", &[], None), LATER);
    assert_refused(mila::prepare(&scratch.config(&[]), &options, |_| {}), LATER);
    assert_refused(mila::write_report(&[&run], scratch.path("page.html")), LATER);
    assert_refused(mila::write_tensorboard(&run), LATER);
    assert_eq!(state(), before);
}

#[test]
fn tokens_of_a_later_version_are_refused() {
    let scratch = with_sample("version-1-tokens");
    let train = |data: &str| scratch.train("out", &[&format!("data.train={}", json!(scratch.path(data)))]);
    raise_version(&scratch, "run/mila-tokens.json");
    assert_refused(train("run"), LATER);

    let mut flags = scratch.read("run/train-00000.marks");
    flags["milamark".len()] = 2;
    scratch.write("alone.marks", flags);
    scratch.write("alone.bin", scratch.read("run/train-00000.bin"));
    assert_refused(train("alone.bin"), LATER);
}

#[test]
fn a_damaged_folder_is_an_error_that_names_the_file() {
    let scratch = Scratch::new();
    scratch.resume("whole", &[], Some(5)).unwrap();
    for name in scratch.list("whole/checkpoints/step-00000005") {
        let bytes = scratch.read(&format!("whole/checkpoints/step-00000005/{name}"));
        for kept in [0, 5, bytes.len() / 2, bytes.len() - 2] {
            let out = format!("cut-{kept}");
            copy_folder(&scratch.path("whole"), &scratch.path(&out));
            scratch.write(&format!("{out}/checkpoints/step-00000005/{name}"), &bytes[..kept]);
            assert_refused(scratch.resume(&out, &[], None), &name);
        }
    }
}

#[test]
fn a_saved_model_opens_as_it_was() {
    let scratch = Scratch::new();
    let mut trained = scratch.train("run", &["tokenizer=bpe", "train.sequence=4"]).unwrap().model;
    trained.save(scratch.path("saved")).unwrap();
    assert_refused(trained.save(scratch.path("run")), "mila overwrites nothing");
    let mut opened = LanguageModel::open(scratch.path("saved"), &cpu()).unwrap();
    let [before, after] = [&mut trained, &mut opened].map(|model| {
        let prompt = model.encode("the").unwrap();
        model.generate(&[prompt], &Sampling::default(), |_, _| Ok(())).unwrap().completions
    });
    assert_eq!(before, after);
}
