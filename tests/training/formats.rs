//! Folders that earlier versions wrote still work. The samples are never regenerated.

use mila::{Config, LanguageModel, Sampling};
use serde_json::json;

use crate::common::runs::{Scratch, copy_folder};
use crate::common::*;

/// `version-1` was stopped at step 6 of 8. The figures are those of the version that wrote it.
#[test]
fn a_run_of_version_1_opens_generates_and_resumes() {
    let (scratch, device) = (Scratch::new(), cpu());
    copy_folder(&root().join("tests/fixtures/formats/version-1"), &scratch.path("run"));
    scratch.write("text.txt", "abcabd".repeat(10));
    for folder in ["run", "run/checkpoints/step-00000006"] {
        let mut model = LanguageModel::open(scratch.path(folder), &device).unwrap();
        assert_eq!(model.complete("abc", &Sampling::greedy(2)).unwrap(), "cc");
        let loss = model.evaluate(&model.encode("abcabdabc").unwrap().into(), None).unwrap().loss;
        assert_close(&[loss], &[1.2894315], 1e-5, folder);
    }

    let data = format!("data.train={}", json!(scratch.path("text.txt")));
    let (config, mut options) =
        (Config::load(scratch.path("run/config.json"), &[&data]).unwrap(), scratch.options("run"));
    options.resume = true;
    mila::train(&config, &options, &device, |_| {}).unwrap();
    let lines = scratch.metrics("run");
    let figures =
        [&lines[6]["loss"], &lines[7]["loss"], &lines[7]["val_loss"]].map(|value| value.as_f64().unwrap());
    assert_close(&figures, &[1.3748501, 1.4055357, 1.2972035], 1e-5, "the last steps");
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
