//! Bad usage ends with status 2 and other bad input with 1, each with a message and no result.

use crate::common::runs::Scratch;
use crate::{command, outcome};

#[test]
fn bad_input_gets_a_status_and_a_message() {
    let scratch = Scratch::new();
    scratch.train("run", &[]).unwrap();
    scratch.write("foreign.txt", "the ZOO");
    scratch.write("latin1.txt", b"caf\xE9");
    let mut table = vec![
        ("", 2, "Usage"),
        ("trian", 2, "train"),
        ("train", 2, "<CONFIG>"),
        ("train tiny.json --stop-after soon", 2, "--stop-after"),
        ("generate run", 2, "--prompt"),
        ("eval run", 2, "--data"),
        ("eval run --data text.txt --weights f8", 2, "bf16"),
        ("eval run --data text.txt --weights FP16", 2, "did you mean `f16`?"),
        ("eval run --data text.txt --weights q8_0", 2, "did you mean `int8`?"),
        ("eval run --data text.txt foreign.txt", 2, "quote a glob"),
        ("train tiny.json --data text.txt foreign.txt", 2, "quote a glob"),
        ("train quikstart", 1, "the recipes are quickstart"),
        ("train run", 1, "is a folder"),
        ("train text.txt", 1, "not valid JSON"),
        (
            "train tiny.json --set train.stpes=1",
            1,
            "`train.stpes`: unknown key `stpes`; did you mean `steps`?",
        ),
        ("train tiny.json --data missing.txt", 1, "missing.txt"),
        ("train tiny.json --data latin1.txt", 1, "line 1 holds invalid UTF-8"),
        ("train tiny.json --resume", 1, "`--resume` needs `--out`"),
        ("train tiny.json --out run", 1, "add `--resume`"),
        ("train tiny.json --out text.txt", 1, "can't create the folder text.txt"),
        ("train tiny.json --init ./missing", 1, "missing"),
        ("train tiny.json --threads 0", 1, "threads must be from 1"),
        ("train tiny.json --device tpu", 1, "unknown device `tpu`"),
        ("train tiny.json --device cuda:99", 1, "cuda:99"),
        ("generate ./missing --prompt t", 1, "missing"),
        ("generate . --prompt t", 1, "config.json"),
        ("generate run --prompt Z", 1, "'Z'"),
        ("generate run --prompt=", 1, "a prompt is empty"),
        ("generate run --prompt thecatsat", 1, "context of 8"),
        ("generate run --prompt-ids 1,x", 1, "`x` is not a token id"),
        ("generate run --prompt-ids 24", 1, "has 24 ids"),
        ("generate run --prompt t --temperature -1", 1, "`temperature` must be 0 or more"),
        ("generate run --prompt t --temperature nan", 1, "`temperature` must be 0 or more"),
        ("generate run --prompt t --top-p 0", 1, "`top_p` must be above 0"),
        ("generate run --prompt t --min-p 2", 1, "`min_p` must be from 0 to 1"),
        ("generate run --prompt t --repetition-penalty 0", 1, "`repetition_penalty` must be from"),
        ("generate run --prompt t --alternatives 21", 1, "at most 20"),
        ("generate run --prompt t --stop=", 1, "a stop string is empty"),
        ("generate run --prompt t --end-token 24", 1, "the end token 24 is out of range"),
        ("generate run --prompt t --cache int8", 2, "the cache holds f32, f16 or bf16"),
        ("bench decode run --batch 0", 1, "`batch` must be from 1"),
        ("bench decode run --prompt-tokens 8", 1, "do not fit in the model's context of 8"),
        ("eval run --data foreign.txt", 1, "foreign.txt: the character 'Z'"),
        ("eval run --data text.txt --sequence 0", 1, "from 1 to the model's context of 8"),
        ("inspect missing.json", 1, "no file or recipe named `missing.json`"),
        ("inspect run --set model.width=4", 1, "change a config, not a model"),
        ("gradcheck text.txt", 1, "not valid JSON"),
    ];
    if cfg!(target_os = "linux") {
        table.push(("train tiny.json --set model.width=4000000", 1, "training needs about"));
    }
    for (line, status, cause) in table {
        let outcome = outcome(&mut command(&scratch, line));
        assert_eq!((outcome.status, &*outcome.stdout), (Some(status), ""), "{line}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(cause), "{line}: {}", outcome.stderr);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_bad_variable_is_named() {
    let scratch = Scratch::new();
    for name in ["DEV", "MILA_ISA"] {
        let outcome = outcome(command(&scratch, "inspect tiny.json").env(name, "abacus"));
        assert!(
            outcome.status == Some(1) && outcome.stderr.contains(name) && outcome.stderr.contains("abacus")
        );
    }
}
