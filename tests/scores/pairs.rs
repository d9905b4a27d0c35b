//! Reading preference pairs, and scoring them.

use crate::base::{INSTRUCT, bytes};
use crate::*;

const PREPARE: &str = "prepare smollm2-dpo --init base --set data.validation=0";

/// The two sides of a pair as the model sees them, with what is learnt in brackets.
fn shown(scratch: &Scratch, record: &Value) -> Vec<String> {
    scratch.write("pair.jsonl", lines([record.clone()]));
    let prepared = object(scratch, &format!("{PREPARE} --data pair.jsonl --show 1"));
    assert_eq!(prepared["records"], 1);
    let span = |span: &Value| {
        let text = span["text"].as_str().unwrap().replace("<|im_start|>", "<").replace("<|im_end|>", ">");
        if span["learnt"] == true { format!("[{text}]") } else { text }
    };
    prepared["shown"]
        .as_array()
        .unwrap()
        .iter()
        .map(|side| side.as_array().unwrap().iter().map(span).collect())
        .collect()
}

#[test]
fn every_usual_layout_gives_its_prompt_and_its_answers() {
    let scratch = INSTRUCT.scratch();
    let user = json!({"role": "user", "content": "q"});
    let [good, bad] = ["y", "n"].map(|content| json!({"role": "assistant", "content": content}));
    let chat = ["<user\nq>\n<assistant\n[y>\n]", "<user\nq>\n<assistant\n[n>\n]"];
    let cases = [
        (json!({"prompt": "q:", "chosen": " y", "rejected": " n"}), ["q:[ y>]", "q:[ n>]"]),
        (
            json!({"chosen": "the sky is blue", "rejected": "the sky is bent"}),
            ["the sky is[ blue>]", "the sky is[ bent>]"],
        ),
        (json!({"prompt": [user], "chosen": [good], "rejected": [bad]}), chat),
        (json!({"prompt": [user], "chosen": "y", "rejected": "n"}), chat),
        (json!({"instruction": "q", "input": "", "output": "o", "chosen": "y", "rejected": "n"}), chat),
        (json!({"system": "", "question": "q", "chosen": "y", "rejected": "n"}), chat),
        (json!({"chosen": [user, good], "rejected": [user, bad]}), chat),
        (
            json!({"prompt": "q", "chosen": [user, good], "rejected": [user, bad], "messages": [user, good]}),
            chat,
        ),
        (json!({"prompt": [user], "chosen": [user, good], "rejected": [user, bad]}), chat),
        (
            json!({"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "y"}, "rejected": {"from": "gpt", "value": "n"}}),
            chat,
        ),
        (
            json!({"system": "s", "prompt": "q", "chosen": "y", "rejected": "n"}),
            ["<system\ns>\n<user\nq>\n<assistant\n[y>\n]", "<system\ns>\n<user\nq>\n<assistant\n[n>\n]"],
        ),
        (
            json!({"chosen": [user, bad, user, good], "rejected": [user, bad, user, bad]}),
            [
                "<user\nq>\n<assistant\nn>\n<user\nq>\n<assistant\n[y>\n]",
                "<user\nq>\n<assistant\nn>\n<user\nq>\n<assistant\n[n>\n]",
            ],
        ),
    ];
    for (record, expected) in cases {
        assert_eq!(shown(&scratch, &record), expected, "{record}");
    }
}

#[test]
fn pairs_stay_whole_and_are_never_learnt_as_plain_records() {
    let scratch = INSTRUCT.scratch();
    let row = |index: usize| format!("p{index},yes,{}\n", "n".repeat(1 + index));
    scratch.write("pairs.csv", format!("prompt,chosen,rejected\n{}", String::from_iter((0..20).map(row))));
    let prepared = object(
        &scratch,
        &format!("{PREPARE} --data pairs.csv --out tokens --set train.sequence=16 --set data.too_long=skip"),
    );
    assert_eq!(prepared["records"], 13);
    // Tokens with no validation split are divided by whole pairs.
    let said =
        succeed(&scratch, "train smollm2-dpo --init base --data tokens --out run --set train.steps=1").stderr;
    assert_says(&said, "18 pairs to train on and 2 to validate on");
    let line = &scratch.metrics("run")[0];
    assert!(number(&line["logps/chosen"]) > number(&line["logps/rejected"]) + 10.0, "{line}");

    scratch.write("plain.jsonl", lines([json!({"prompt": "a", "completion": "b"})]));
    for (line, expected) in [
        ("smollm2-lora --data tokens", "train.objective=dpo"),
        ("smollm2-lora --data pairs.csv", "train.objective=dpo"),
        ("smollm2-dpo --data text.txt", "no preference pairs"),
        ("smollm2-dpo --data plain.jsonl", "needs `chosen` and `rejected`"),
        ("smollm2-dpo --data pairs.csv --set train.sequence=16", "`train.sequence`"),
        ("smollm2-dpo --data pairs.csv --set train.objective.beta=0", "beta"),
    ] {
        assert_says(&fail(&scratch, &format!("train {line} --init base --out refused")), expected);
        assert!(!scratch.path("refused").exists());
    }
}

#[test]
fn eval_counts_the_pairs_whose_chosen_answer_is_likelier() {
    let scratch = INSTRUCT.scratch();
    let pairs = Vec::from_iter((0..30).map(|index| [0, 100, 200].map(|offset| word(index + offset, 3))));
    scratch.write(
        "pairs.jsonl",
        lines(pairs.iter().map(|[p, c, r]| json!({"prompt": p, "chosen": c, "rejected": r}))),
    );
    succeed(
        &scratch,
        "train smollm2-dpo --init base --data pairs.jsonl --out run --set model.quantization={} --set train.optimizer.lr=0.003",
    );
    let [tuned, base] = ["run", "base"].map(|name| {
        let mut plain = Plain::open(&scratch, name);
        let mut score =
            |prompt, answer| plain.log_prob(&bytes(prompt), &[bytes(answer), vec![INSTRUCT.end]].concat());
        Vec::from_iter(pairs.iter().map(|[p, c, r]| [score(p, c), score(p, r)]))
    });
    let found = object(&scratch, "eval run --data pairs.jsonl --against base");
    let share = |count: usize| count as f64 / 30.0;
    assert_eq!(number(&found["accuracy"]), share(tuned.iter().filter(|own| own[0] > own[1]).count()));
    let gains = tuned.iter().zip(&base).filter(|(own, base)| own[0] - base[0] > own[1] - base[1]);
    // Rounding may break the tie of two equal answers either way.
    let ties = pairs.iter().filter(|own| own[1] == own[2]).count();
    assert!((number(&found["reward_accuracy"]) - share(gains.count())).abs() <= share(ties));
    let nats = -tuned.iter().map(|own| own[0]).sum::<f64>();
    common::assert_close(
        &[number(&found["loss"]) * number(&found["tokens"])],
        &[nats],
        1e-5,
        "the chosen answers' loss",
    );
}
