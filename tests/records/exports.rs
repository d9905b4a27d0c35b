//! An export is the model that was tuned, or is refused.

use crate::base::*;
use crate::*;

fn with_chats() -> Scratch {
    let scratch = INSTRUCT.scratch();
    scratch.write(
        "a.jsonl",
        lines([("a", "cat"), ("b", "dog"), ("cc", "a bird"), ("d", "fox")].map(|(ask, say)| chat(ask, say))),
    );
    scratch
}

fn loss(scratch: &Scratch, model: &str, data: &str) -> f64 {
    number(&object(scratch, &format!("eval {model} --data {data}"))["loss"])
}

#[test]
fn validation_eval_and_the_export_agree() {
    let scratch = with_chats();
    scratch.write("long.jsonl", lines([json!({"text": "abcdefg".repeat(40)})]));
    scratch.write("b.jsonl", lines([pair("a", "b"), pair("c", "d")]));
    let as_chats = "--set data.columns.user=prompt --set data.columns.assistant=completion";
    for (data, columns, out) in [
        ("a.jsonl", "", "chats"),
        ("b.jsonl", as_chats, "mapped"),
        ("long.jsonl", "", "texts"),
        ("text.txt", "", "stream"),
    ] {
        let changes =
            format!(r#"--set train.steps=10 --set train.sequence=40 --set data.validation=["{data}"]"#);
        let validated = number(
            &object(&scratch, &format!("{TUNE} --data {data} {changes} {columns} --out {out}"))["val_loss"],
        );
        succeed(&scratch, &format!("export {out} --out {out}-hf"));
        succeed(&scratch, &format!("export {out}-hf --format mila --out {out}-mila"));
        let losses = ["", "-hf", "-mila"].map(|kind| loss(&scratch, &format!("{out}{kind}"), data));
        common::assert_close(&losses, &[validated; 3], 1e-5, out);
    }
}

#[test]
fn rounding_that_would_undo_a_tuning_is_refused() {
    for (trained, finer) in [("int4", "int8"), ("int8", "bf16")] {
        let scratch = with_chats();
        let changes = "--set train.steps=100 --set train.optimizer.lr=0.01 --set data.validation=0";
        succeed(
            &scratch,
            &format!(
                "{TUNE} --data a.jsonl {changes} --set model.quantization.weight_storage={trained} --out run"
            ),
        );
        for target in ["--format mila --out no", "--format hf --out no", "--out no.gguf"] {
            let said = fail(&scratch, &format!("export run --weights {trained} {target}"));
            assert!(said.contains(&format!("`--weights {finer}`")), "{said}");
        }
        assert!(!scratch.path("no").exists() && !scratch.path("no.gguf").exists());
        succeed(&scratch, &format!("export run --weights {finer} --format mila --out kept"));
        let [before, run, kept] = ["base", "run", "kept"].map(|model| loss(&scratch, model, "a.jsonl"));
        assert!(run < before / 4.0 && kept - run < (before - run) / 100.0, "{before}, {run}, {kept}");
    }
}

#[test]
fn an_adapter_is_refused_if_any_earlier_run_changed_its_base() {
    let scratch = with_chats();
    let brief = "--data a.jsonl --set train.steps=2";
    succeed(&scratch, &format!(r#"{TUNE} {brief} --set train.unfreeze=["head"] --out first"#));
    succeed(&scratch, &format!("train smollm2-lora --init first {brief} --out second"));
    succeed(&scratch, &format!("train smollm2-lora --init second {brief} --out third"));
    for run in ["first", "second", "third"] {
        assert!(
            fail(&scratch, &format!("export {run} --format peft --out no")).contains("`train.unfreeze`"),
            "{run}"
        );
    }
}

#[test]
fn an_adapter_names_its_bases_revision_apart() {
    let scratch = with_chats();
    let repository = "hub/models--owner--model";
    let commit = "a".repeat(40);
    scratch.write(&format!("{repository}/refs/v1"), &commit);
    common::runs::copy_folder(
        &scratch.path("base"),
        &scratch.path(&format!("{repository}/snapshots/{commit}")),
    );
    let mut train = command(&scratch, "train smollm2-lora --init owner/model@v1 --data a.jsonl --out run");
    let trained = outcome(train.env("HF_HUB_CACHE", scratch.path("hub")).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(trained.status, Some(0), "{}", trained.stderr);
    succeed(&scratch, "export run --format peft --out adapter");
    let config = read_json(&scratch, "adapter/adapter_config.json");
    assert_eq!([&config["base_model_name_or_path"], &config["revision"]], ["owner/model", "v1"]);
}

#[test]
fn generation_settings_are_kept_and_are_the_defaults_of_chat_and_the_server() {
    let scratch = with_chats();
    let settings = json!({"do_sample": true, "temperature": 1.5, "top_k": 1, "max_new_tokens": 6, "pad_token_id": 0, "eos_token_id": [IM_END]});
    scratch.write("base/generation_config.json", settings.to_string());
    succeed(&scratch, &format!("{TUNE} --data a.jsonl --set train.steps=1 --out run"));
    for format in ["hf", "mila", "peft"] {
        succeed(&scratch, &format!("export run --format {format} --out {format}"));
    }
    for folder in ["run", "run/checkpoints/step-00000001", "hf", "mila", "peft"] {
        assert_eq!(read_json(&scratch, &format!("{folder}/generation_config.json")), settings, "{folder}");
    }
    succeed(&scratch, "export run --out a.gguf");
    let metadata = common::gguf::File::parse(&scratch.read("a.gguf")).metadata;
    assert_eq!(
        [&metadata["general.sampling.temp"], &metadata["general.sampling.top_k"]],
        [&json!(1.5), &json!(1)]
    );

    scratch.write("asked", "a");
    let said = |flags: &str| {
        let mut chat = command(&scratch, &format!("chat run --seed 1 {flags}"));
        outcome(chat.stdin(std::fs::File::open(scratch.path("asked")).unwrap())).stdout
    };
    let greedy = said("--temperature 0 --max-tokens 6 --top-k 0");
    assert!(said("") == greedy && said("--top-k 0") != greedy, "{greedy}");
    #[cfg(feature = "serve")]
    {
        let served = common::http::Served::of(scratch, |_| {});
        let answer = served
            .client
            .post(common::http::CHAT, &json!({"messages": [{"role": "user", "content": "a"}]}))
            .json();
        assert_eq!(format!("{}\n", answer["choices"][0]["message"]["content"].as_str().unwrap()), greedy);
    }
}

#[test]
fn the_best_checkpoint_is_named_and_can_be_given_as_the_model() {
    let scratch = with_chats();
    let overfit = "--set train.steps=100 --set train.eval_every=2 --set train.optimizer.lr=0.02";
    let best = object(&scratch, &format!("{TUNE} --data a.jsonl {overfit} --out run"))["best"].clone();
    let best = best.as_str().unwrap();
    assert!(succeed(&scratch, "export run --out last").stderr.contains("give run/best"), "{best}");
    assert!(!succeed(&scratch, "export run/best --out best").stderr.contains("lowest"));
    let [named, exported, itself, last] =
        ["run/best", "best", best, "run"].map(|model| loss(&scratch, model, "a.jsonl"));
    common::assert_close(&[named, exported], &[itself; 2], 1e-5, best);
    assert!((last - itself).abs() > 0.01);

    succeed(&scratch, &format!("{TUNE} --data a.jsonl --set data.validation=0 --out unvalidated"));
    assert!(fail(&scratch, "eval unvalidated/best --data a.jsonl").contains("has no best checkpoint"));
}
