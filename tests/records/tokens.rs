//! The tokens of a record are those that transformers would give.

use mila::{LanguageModel, Message};

use crate::base::*;
use crate::*;

fn evaluated(scratch: &Scratch, records: impl IntoIterator<Item = Value>) -> Value {
    scratch.write("a.jsonl", lines(records));
    object(scratch, "eval base --data a.jsonl")
}

#[test]
fn a_record_has_one_beginning_and_the_declared_end() {
    let scratch = Base { has_bos: true, end: STOP, ..PLAIN }.scratch();
    let text = (vec![BOS], [bytes("ab"), vec![STOP]].concat());
    let answer = ([vec![BOS], bytes("a")].concat(), [bytes("b"), vec![STOP]].concat());
    let turn = ([vec![BOS], bytes("user:\nq\nassistant:\n")].concat(), [bytes("a"), vec![STOP]].concat());
    let cases = [
        (json!({"text": "ab"}), &text),
        (json!({"text": "<s>ab<|stop|>"}), &text),
        (pair("a", "b"), &answer),
        (pair("<s>a", "b<|stop|>"), &answer),
        (chat("q", "a"), &turn),
    ];
    for (record, expected) in cases {
        assert_scores(&scratch, &evaluated(&scratch, [record]), std::slice::from_ref(expected));
    }
    let model = LanguageModel::open(scratch.path("base"), &common::cpu()).unwrap();
    assert_eq!(["a", "<s>a"].map(|prompt| model.encode(prompt).unwrap()), [[BOS, 97]; 2]);
}

#[test]
fn an_answer_that_is_a_part_of_its_roles_name_is_found_by_position() {
    let template = "{% for m in messages %}<|{{ m.role | title }}|>{{ m.content }}{{ eos_token if m.role != 'user' }}{% endfor %}\
        {{ '<|Assistant|><think>' if add_generation_prompt }}";
    let scratch = Base { template: Some(template), ..PLAIN }.scratch();
    let expected =
        ["A", "B"].map(|answer| (vec![260, 113, 261], [bytes(answer), vec![END_OF_TEXT]].concat()));
    assert_scores(&scratch, &evaluated(&scratch, ["A", "B"].map(|answer| chat("q", answer))), &expected);
}

#[test]
fn a_template_has_the_tokens_that_transformers_has() {
    let scratch = PLAIN.scratch();
    let added = json!({"263": {"content": "<|turn|>", "special": true}, "264": {"content": "<|more|>", "special": false}});
    let settings = json!({"added_tokens_decoder": added, "additional_special_tokens": ["<|last|>"]});
    scratch.write("base/tokenizer_config.json", settings.to_string());
    scratch.write(
        "base/chat_template.jinja",
        "<|turn|>{{ messages[0].content }}<|more|><|last|>{{ eos_token }}",
    );
    succeed(&scratch, "export base --out copy");
    for folder in ["base", "copy"] {
        let model = LanguageModel::open(scratch.path(folder), &common::cpu()).unwrap();
        assert_eq!(
            model.encode_chat(&[Message::new("user", "a")]).unwrap(),
            [263, 97, 264, 265, END_OF_TEXT]
        );
    }
}

#[test]
fn chats_that_were_prepared_under_another_template_are_refused() {
    let scratch = INSTRUCT.scratch();
    scratch.write("a.jsonl", lines((0..10).map(|n| chat(&format!("q{n}"), "a"))));
    succeed(&scratch, "prepare smollm2-lora --init base --data a.jsonl --out tokens");
    succeed(&scratch, &format!("{TUNE} --data tokens --out prepared"));
    succeed(&scratch, &format!("{TUNE} --data a.jsonl --out direct"));
    scratch.assert_same_run("prepared", "direct");
    scratch.write("base/chat_template.jinja", CHAT_ML.replace("m.role", "m.role | upper"));
    for line in [&format!("{TUNE} --data tokens"), "eval base --data tokens/train-00000.bin"] {
        assert!(fail(&scratch, line).contains("prepared with another chat template"), "{line}");
    }
}

#[test]
fn unwanted_answers_are_left_out_and_other_tasks_are_refused() {
    let scratch = PLAIN.scratch();
    let bad = json!({"prompt": "a", "completion": "bad", "label": false});
    let result = evaluated(&scratch, [bad.clone(), pair("a", "b")]);
    assert_scores(&scratch, &result, &[(bytes("a"), vec![98, END_OF_TEXT])]);
    scratch.write("a.csv", "prompt,completion\na,b\n,c\n");
    assert!(
        succeed(&scratch, "eval base --data a.csv")
            .stderr
            .contains("1 records in a.csv have an answer and an empty prompt")
    );
    for (record, cause) in [
        (bad, "only 1 records whose `label` marks them as unwanted"),
        (json!({"prompt": "a", "completion": "b", "images": ["a.png"]}), "`images`"),
        (json!({"prompt": "a", "chosen": "b", "rejected": "c"}), "looks like preference data"),
        (json!({"text": "a", "label": 1}), "looks like a labelled table"),
    ] {
        scratch.write("a.jsonl", lines([record]));
        let said = fail(&scratch, &format!("{TUNE} --data a.jsonl"));
        assert!(said.contains(cause), "{said}");
    }
}

#[cfg(feature = "serve")]
#[test]
fn text_offsets_do_not_count_a_beginning_that_the_client_did_not_write() {
    let scratch = Base { has_bos: true, ..PLAIN }.scratch();
    std::fs::rename(scratch.path("base"), scratch.path("run")).unwrap();
    let served = common::http::Served::of(scratch, |_| {});
    for (prompt, offset) in [(json!("né"), 2), (json!("<s>né"), 5), (json!([BOS, 97]), 1), (json!([97]), 1)]
    {
        let request = json!({"prompt": prompt, "logprobs": 0, "max_tokens": 1, "ignore_eos": true});
        let answer = served.client.post(common::http::COMPLETIONS, &request).json();
        assert_eq!(answer["choices"][0]["logprobs"]["text_offset"], json!([offset]), "{prompt}");
    }
}
