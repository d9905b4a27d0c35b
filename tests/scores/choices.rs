//! Multiple choice.

use crate::base::{BOS, Base, INSTRUCT, PLAIN, bytes};
use crate::*;

/// Questions whose choices start alike for a while, one of them the start of another.
fn questions(count: usize, longest: u64) -> Vec<(String, Vec<String>, usize)> {
    let question = |index: usize| {
        let start = word(index + 500, 4);
        let mut choices =
            Vec::from_iter((0..2 + index % 3).map(|at| format!("{start}{}{at}", word(7 * index + at, 9))));
        choices[1] = if index.is_multiple_of(5) { format!("{}a", choices[0]) } else { choices[1].clone() };
        (word(index, longest) + ["", " ", ":"][index % 3], choices, index % 2)
    };
    (0..count).map(question).collect()
}

/// `questions` that all start with the same examples.
fn few_shot(count: usize) -> Vec<(String, Vec<String>, usize)> {
    let mut all = questions(count, 20);
    all.iter_mut().for_each(|own| own.0.insert_str(0, &"ab: c. ".repeat(10)));
    all
}

/// Scores the questions with `model`, and requires what the full logits give.
#[track_caller]
fn assert_scores(scratch: &Scratch, model: &str, before: &[u32], questions: &[(String, Vec<String>, usize)]) {
    let record = |(prompt, choices, answer): &(_, _, _)| json!({"prompt": prompt, "choices": choices, "answer": answer});
    scratch.write("quiz.jsonl", lines(questions.iter().map(record)));
    let wrong = format!("wrong-{model}.jsonl");
    let found = object(scratch, &format!("eval {model} --data quiz.jsonl --wrong {wrong}"));
    let mut plain = Plain::open(scratch, model);
    let mut right = [0.0; 2];
    let mut picked_wrongly = Vec::new();
    for (prompt, choices, answer) in questions {
        let stem = prompt.trim_end();
        let score = |choice| {
            plain.log_prob(
                &[before, &bytes(stem)].concat(),
                &bytes(&format!("{}{choice}", &prompt[stem.len()..])),
            )
        };
        let scores = Vec::from_iter(choices.iter().map(score));
        let per_character =
            Vec::from_iter(scores.iter().zip(choices).map(|(own, choice)| own / choice.len() as f64));
        right[0] += f64::from(likeliest(&scores) == *answer);
        right[1] += f64::from(likeliest(&per_character) == *answer);
        if likeliest(&scores) != *answer {
            picked_wrongly.push(json!([prompt, choices[*answer], choices[likeliest(&scores)]]));
        }
    }
    let count = questions.len() as f64;
    assert_eq!(
        [&found["accuracy"], &found["accuracy_norm"]].map(number),
        right.map(|own| own / count),
        "{model}"
    );
    assert_eq!(number(&found["records"]), count);
    let share = right[0] / count;
    assert_eq!(number(&found["standard_error"]), (share * (1.0 - share) / (count - 1.0)).sqrt());
    let written = read_lines(scratch, &wrong).into_iter();
    let written = written.map(|line| json!([line["record"]["prompt"], line["expected"], line["answer"]]));
    assert_eq!(Vec::from_iter(written), picked_wrongly, "{model}");
}

#[test]
fn the_picks_are_those_of_the_full_logits() {
    // Several groups of questions, and prompts that pass a page of the cache and are cut between steps.
    assert_scores(&PLAIN.scratch(), "base", &[], &questions(70, 200));
    assert_scores(&PLAIN.scratch(), "base", &[], &few_shot(70));
    assert_scores(
        &Base { has_bos: true, is_gpt2: true, ..PLAIN }.scratch(),
        "base",
        &[BOS],
        &questions(20, 9),
    );
}

#[test]
fn layers_with_a_state_or_a_window_fork_too() {
    let scratch = Scratch::new();
    for (name, mixer) in [
        ("delta", r#"{"type": "gated_delta_net"}"#),
        ("conv", r#"{"type": "short_conv"}"#),
        ("window", r#"{"heads": 2, "window": 5}"#),
    ] {
        let mixer = format!("model.block.attention={mixer}");
        scratch.train(name, &[&mixer, "tokenizer=byte", "model.width=16", "model.context=128"]).unwrap();
        assert_scores(&scratch, name, &[], &questions(20, 90));
        std::fs::remove_file(scratch.path(&format!("wrong-{name}.jsonl"))).unwrap();
        assert_scores(&scratch, name, &[], &few_shot(20));
    }
}

#[test]
fn every_usual_layout_gives_the_same_score() {
    let scratch = INSTRUCT.scratch();
    let mut questions = questions(12, 9);
    questions.iter_mut().for_each(|own| own.0 = format!("{} ", own.0.trim_end()));
    let score = |name: &str, contents: String, more: &str| {
        scratch.write(name, contents);
        object(&scratch, &format!("eval base --data {name} {more}"))
    };
    let each = |write: fn(&str, &[String], usize) -> Value| {
        lines(questions.iter().map(|own| write(&own.0, &own.1, own.2)))
    };
    let expected = score("a.jsonl", each(|p, c, a| json!({"prompt": p, "choices": c, "answer": a})), "");
    type Layout = fn(&str, &[String], usize) -> Value;
    let layouts: [Layout; 5] = [
        |p, c, a| json!({"question": p.trim_end(), "choices": c, "answer": a}),
        |p, c, a| json!({"query": p, "choices": c, "gold": a}),
        |p, c, a| json!({"question": p, "options": c, "answer": c[a]}),
        |p, c, a| json!({"question": p, "choices": c, "answer": (["A", "B"][a])}),
        |p, c, a| json!({"question": p, "choices": {"text": c, "label": ["1", "2"]}, "answerKey": (a + 1).to_string()}),
    ];
    for layout in layouts {
        assert_eq!(score("b.jsonl", each(layout), ""), expected);
    }
    let row = |(p, c, a): &(String, _, usize)| {
        format!("{p};\"{}\";{a}.0\r\n", json!(c).to_string().replace('"', "\"\""))
    };
    let table = format!("asked;choices;right\r\n{}", String::from_iter(questions.iter().map(row)));
    assert_eq!(score("c.csv", table, r#"--set data.columns={"prompt":"asked","answer":"right"}"#), expected);

    let row = |(p, c, a): &(String, Vec<String>, usize)| {
        format!("{},{}{},{}\n", p.trim_end(), c.join(","), ",".repeat(4 - c.len()), ["A", "b"][*a])
    };
    let table = format!("Question,A,B,C,D,Answer\n{}", String::from_iter(questions.iter().map(row)));
    assert_eq!(score("letters.csv", table, ""), expected);
    scratch.write("gap.csv", "question,A,B,C,answer\nq,x,y,z,A\nq,x,,z,B\n");
    assert_says(&fail(&scratch, "eval base --data gap.csv"), "row 3: its answer is B");

    let tight = each(|p, c, a| json!({"prompt": p.trim_end(), "choices": c, "answer": a}));
    assert_eq!(score("tight.jsonl", tight, "--set data.columns.question=prompt"), expected);
    let warns =
        |name| succeed(&scratch, &format!("eval base --data {name}")).stderr.contains("with no space");
    assert_eq!(["tight.jsonl", "a.jsonl"].map(warns), [true, false]);

    let as_chat =
        each(|p, c, a| json!({"prompt": [{"role": "user", "content": p}], "choices": c, "answer": a}));
    let as_text = each(
        |p, c, a| json!({"prompt": format!("<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n"), "choices": c, "answer": a}),
    );
    assert_eq!(score("d.jsonl", as_chat, ""), score("e.jsonl", as_text, ""));
}

#[test]
fn faults_name_their_line_and_their_fix() {
    let scratch = Base { context: 16, ..PLAIN }.scratch();
    let good = json!({"prompt": "a", "choices": ["b", "c"], "answer": 0});
    let long = json!({"prompt": "a".repeat(20), "choices": ["b", "c"], "answer": 0});
    for (record, expected) in [
        (json!({"prompt": "a", "choices": ["b", "c"], "answer": 2}), "index from 0 to 1"),
        (json!({"prompt": "a", "choices": ["b", "c"], "answer": -1}), "index from 0 to 1"),
        (
            json!({"prompt": "a", "choices": ["1", "2"], "answer": "1"}),
            "text of one choice and the place of another",
        ),
        (json!({"prompt": "a", "choices": ["b", ""], "answer": 0}), "is empty"),
        (json!({"prompt": "a", "choices": ["b"], "answer": 0}), "at least two"),
        (json!({"prompt": "a", "choices": "['b', 'c']", "answer": 0}), "written as JSON"),
        (json!({"prompt": "a", "choices": ["b", "c"]}), "data.columns.answer"),
        (json!({"prompt": "a", "choices": ["b", "c"], "answer": null}), "its `answer` is empty"),
        (json!({"prompt": null, "choices": ["b", "c"], "answer": 0}), "its `prompt` is empty"),
        (json!({"goal": "a", "choices": ["b", "c"], "answer": 0}), "data.columns.prompt"),
        (json!({"prompt": "a", "completion": "b"}), "no `choices`"),
        (long.clone(), "data.too_long"),
    ] {
        scratch.write("quiz.jsonl", lines([good.clone(), record]));
        let message = fail(&scratch, "eval base --data quiz.jsonl --wrong wrong.jsonl");
        assert_says(&message, expected);
        assert_says(&message, "quiz.jsonl: line 2");
        assert!(!scratch.path("wrong.jsonl").exists() && !message.contains("can't write"), "{message}");
    }
    for (way, records) in [("skip", 1), ("truncate", 2)] {
        assert_eq!(
            object(&scratch, &format!("eval base --data quiz.jsonl --set data.too_long={way}"))["records"],
            records
        );
    }
    for (flags, expected) in [
        ("--generate", "leave `--generate` out"),
        ("--against base", "does not apply"),
        ("--wrong text.txt", "exists"),
    ] {
        assert_says(&fail(&scratch, &format!("eval base --data quiz.jsonl {flags}")), expected);
    }
}
