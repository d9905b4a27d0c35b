use anyhow::Result;
use mila_core::Random;
use serde_json::{Value, json};

use super::*;
use crate::data::table::parse_line;
use crate::data::{DataConfig, Settings};

fn read(line: &str, data: &Value, stats: &mut RecordStats) -> Result<Option<Record>> {
    let data: DataConfig = serde_json::from_value(data.clone())?;
    Settings::of(&data, 0)?.record(parse_line(line)?, stats)
}

/// What is learnt in brackets, and then any unused keys, or why it was skipped.
fn described(line: &str, data: &Value) -> String {
    let mut stats = RecordStats::default();
    let turn = |turn: &Turn| {
        let calls = turn
            .tool_calls
            .iter()
            .map(|call| format!("{}{}", call["function"]["name"], call["function"]["arguments"]));
        let thought = if turn.reasoning.is_empty() { String::new() } else { format!("({})", turn.reasoning) };
        let text = format!("{thought}{}{}", turn.content, String::from_iter(calls));
        format!("{}:{};", &turn.role[..1], if turn.is_learnt { format!("[{text}]") } else { text })
    };
    let record = match read(line, data, &mut stats).unwrap_or_else(|error| panic!("{line}: {error:#}")) {
        Some(Record::Preference(_)) => panic!("{line} is read as a pair"),
        Some(Record::Text(text)) => format!("[{text}]"),
        Some(Record::Pair { prompt, completion }) => format!("{prompt}[{completion}]"),
        Some(Record::Chat(chat)) => {
            String::from_iter(chat.variables.keys().cloned().chain(chat.turns.iter().map(turn)))
        }
        None => stats.skipped.into_keys().collect(),
    };
    Vec::from_iter([record].into_iter().chain(stats.unused)).join(" -")
}

const CHAT: &str = r#"{"id": 1, "prompt": "p", "messages": [{"role": "User", "content": "q", "weight": 1},
    {"role": "assistant", "content": "a", "tool_calls": []}]}"#;

#[test]
fn each_usual_layout_is_read() {
    let cases = [
        (r#"{"text": "a\u00e9\n", "meta": {"text": 1}}"#, "[aé\n] -meta"),
        (r#" {"prompt": "p", "TEXT": "t", "completion": null} "#, "[t] -prompt"),
        (r#"{"completion": "c", " Prompt ": "p", "system": ""}"#, "p[c]"),
        (r#"{"prompt": 7, "completion": 1.50}"#, "7[1.50]"),
        (r#"{"prompt": "p", "completion": null}"#, "with no text or no answer"),
        (r#"{"prompt": "p", "completion": "c", "label": "billing"}"#, "p[c] -label"),
        (CHAT, "u:q;a:[a]; -id -prompt"),
        (
            r#"{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "x": 1}]}"#,
            "u:q;a:[a]; -messages.x",
        ),
        (
            r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}, {"type": "text", "text": "?"}]}], "response": "a"}"#,
            "u:q?;a:[a];",
        ),
        (
            r#"{"messages": "[{\"role\": \"developer\", \"content\": \"s\"}, {\"role\": \"assistant\", \"content\": \"a\"}]"}"#,
            "s:s;a:[a];",
        ),
        (r#"{"system": "s", "messages": []}"#, "with no text or no answer"),
        (r#"{"instruction": "q", "input": "", "output": "a", "history": []}"#, "u:q;a:[a];"),
        (
            r#"{"instruction": "q", "input": "i", "output": "a", "history": [["b", "c"]]}"#,
            "u:b;a:[c];u:q\n\ni;a:[a];",
        ),
        (r#"{"instruction": "q", "output": "a", "text": "t"}"#, "u:q;a:[a]; -text"),
        (r#"{"instruction": "q", "output": "", "text": "t"}"#, "with no text or no answer"),
        (r#"{"instruction": "Solve", "question": "q", "answer": "a"}"#, "u:Solve\n\nq;a:[a];"),
        (r#"{"instruction": "", "question": "q", "output": "", "response": "a"}"#, "u:q;a:[a];"),
        (r#"{"text": "t", "category": "c", "url": "u"}"#, "[t] -category -url"),
        (
            r#"{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "args": {"x": 1}}]}]}"#,
            r#"a:["f"{"x":1}];"#,
        ),
        (
            r#"{"instruction": "q", "context": "c", "response": "a", "category": "x"}"#,
            "u:q\n\nc;a:[a]; -category",
        ),
        (r#"{"question": "q", "answer": "a", "reasoning": "r"}"#, "u:q;a:[(r)a];"),
        (r#"{"system_prompt": "s", "question": "q", "response": "a", "user": "bo"}"#, "s:s;u:q;a:[a]; -user"),
        (r#"{"input": "q", "output": "a", "chat_template_kwargs": {"brief": true}}"#, "briefu:q;a:[a];"),
        (
            r#"{"prompt": [{"role": "assistant", "content": "a"}, {"role": "user", "content": "q"}],
                "completion": [{"role": "assistant", "content": "b", "reasoning_content": "r"}]}"#,
            "a:a;u:q;a:[(r)b];",
        ),
        (
            r#"{"tools": [{"name": "f"}], "messages": [{"role": "assistant", "content": null, "tool_calls":
                [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"role": "tool", "content": "2"}]}"#,
            r#"toolsa:["f"{"x":1}];t:2;"#,
        ),
        (
            r#"{"conversations": [{"from": "function_call", "value": "{\"name\": \"f\"}"}, {"from": "observation", "value": "2"}]}"#,
            r#"a:["f"{}];t:2;"#,
        ),
    ];
    for (line, expected) in cases {
        assert_eq!(described(line, &json!({})), expected);
    }
}

#[test]
fn columns_and_the_field_choose_the_parts() {
    let cases = [
        (json!({"columns": {"text": "n"}}), r#"{"n": 7}"#, "[7]"),
        (json!({"field": "content"}), r#"{"text": "t", "content": "c"}"#, "[c] -text"),
        (json!({"field": "completion"}), r#"{"text": "t", "prompt": "p", "completion": "c"}"#, "p[c] -text"),
        (json!({"field": "text"}), r#"{"text": "t", "label": 2}"#, "[t] -label"),
        (json!({"field": "text"}), r#"{"text": "t", "label": 0}"#, "[t] -label"),
        (
            json!({"columns": {"text": "Body"}}),
            r#"{"text": "t", "body": "b", "label": false}"#,
            "[b] -label -text",
        ),
        (
            json!({"columns": {"prompt": "text", "completion": "label"}}),
            r#"{"text": "t", "label": 0}"#,
            "t[0]",
        ),
        (
            json!({"columns": {"prompt": "a", "completion": "label"}}),
            r#"{"a": "t", "label": false}"#,
            "t[false]",
        ),
        (
            json!({"columns": {"user": "a", "assistant": "b", "system": "c"}}),
            r#"{"a": "q", "b": "r", "c": "s"}"#,
            "s:s;u:q;a:[r];",
        ),
        (
            json!({"columns": {"user": "prompt", "assistant": "completion"}}),
            r#"{"prompt": "q", "completion": "a", "system": "s"}"#,
            "s:s;u:q;a:[a];",
        ),
        (
            json!({"columns": {"assistant": "chosen"}}),
            r#"{"prompt": "q", "chosen": "a", "rejected": "b"}"#,
            "u:q;a:[a]; -rejected",
        ),
        (
            json!({"columns": {"images": null}}),
            r#"{"prompt": "p", "completion": "c", "images": ["a.png"]}"#,
            "p[c] -images",
        ),
        (
            json!({"columns": {"weight": "ok"}}),
            r#"{"prompt": "p", "completion": "c", "ok": "0"}"#,
            "whose `weight` marks them as unwanted",
        ),
    ];
    for (data, line, expected) in cases {
        assert_eq!(described(line, &data), expected, "{data}");
    }
}

#[test]
fn an_unwanted_answer_is_not_learnt() {
    let weight_keys = [
        ("label", json!(false)),
        ("label", json!("FALSE")),
        ("weight", json!(false)),
        ("weight", json!(0.0)),
        ("loss", json!(false)),
        ("train", json!(false)),
        ("loss_weight", json!(0)),
    ];
    for (key, value) in weight_keys {
        let skipped = format!("whose `{key}` marks them as unwanted");
        let bad = json!({"role": "assistant", "content": "bad", key: value});
        let good = json!({"role": "assistant", "content": "good"});
        let cases = [
            (json!({"prompt": "p", "completion": "bad", key: value}), &*skipped),
            (json!({"messages": [good], key: value}), &skipped),
            (json!({"messages": [bad]}), &skipped),
            (json!({"messages": [bad, good]}), "a:bad;a:[good];"),
            (json!({"prompt": "p", "completion": "good", key: true}), "p[good]"),
        ];
        for (record, expected) in cases {
            assert_eq!(described(&record.to_string(), &json!({})), expected);
        }
    }
}

#[test]
fn what_is_broken_ambiguous_or_another_task_is_named() {
    let nested = format!(r#"{{"text": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let cases = [
        (r#"[{"text": "a"}]"#, "not a JSON object"),
        (r#"{"text": "a"#, "ends within its object"),
        (r#"{"text": "a"},"#, "at byte 14 (trailing characters)"),
        (r#"{"text": "\ud83d."}"#, "not valid JSON at byte"),
        (&nested, "recursion limit"),
        (r#"{"text": 3}"#, "`text` must be a string"),
        (r#"{"text": "a", "text": "b"}"#, "has `text` twice"),
        (r#"{"text": "a", "messages": [{}]}"#, "both `text` and `messages`"),
        (
            r#"{"id": 1, "body": "a b", "queue": "c"}"#,
            r#"has `id`, `body`, `queue`, which is no layout that mila knows; say which column is asked and which is learnt, as in --set 'data.columns={"prompt":"body","completion":"queue"}'"#,
        ),
        (r#"{"completion": "a"}"#, "it has `completion`, which is no layout"),
        (r#"{"messages": "a"}"#, "must be a list"),
        (
            r#"{"user": "bo", "Message": "a", "Agent Reply": "a b c", "priority": "low"}"#,
            r#"{"prompt":"Message","completion":"Agent Reply"}"#,
        ),
        (r#"{"user": "bo", "message": "a", "response": "b"}"#, "which is no layout"),
        (r#"{"question": {"0": "q"}, "answer": {"0": "a"}}"#, r#"orient="records""#),
        (r#"{"question": "q", "answer": ["a", "b"]}"#, "its `answer` is a list"),
        (r#"{"id": 1, "text": "t", "category": "c"}"#, "looks like a labelled table"),
        (
            r#"{"context": "c", "messages": [{"role": "assistant", "content": "a"}]}"#,
            "no place for its `context`",
        ),
        (
            r#"{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "kwargs": {}}]}]}"#,
            "has `kwargs` and no `arguments`",
        ),
        (r#"{"messages": [{"role": "gpt", "content": "a"}]}"#, "message 1: its role is `gpt`"),
        (r#"{"messages": [{"role": "user", "text": "a"}]}"#, "it has no `content`"),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, "mila reads no images"),
        (r#"{"messages": [{"role": "assistant", "tool_calls": [{}]}]}"#, "must have a `name`"),
        (r#"{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}"#, "its `weight` is 0.5"),
        (r#"{"prompt": "p", "completion": "c", "label": 0}"#, "its `label` is 0"),
        (r#"{"prompt": "p", "completion": "c", "system": "s"}"#, "no place for its `system`"),
        (r#"{"prompt": "p", "completion": "c", "images": ["a.png"]}"#, "can't show its `images`"),
        (r#"{"question": "p", "answer": 1, "choices": ["a", "b"]}"#, "can't show its `choices`"),
        (
            r#"{"instruction": "p", "output": "o", "chosen": "a", "rejected": "b"}"#,
            "looks like preference data",
        ),
        (r#"{"chosen": [{"role": "user"}], "rejected": [{}]}"#, "data.columns.messages=chosen"),
        (
            r#"{"text": "t", "label": 0}"#,
            r#"labelled table; to learn the labels, add --set 'data.columns={"prompt":"text","completion":"label"}'"#,
        ),
    ];
    for (line, cause) in cases {
        let message = format!("{:#}", read(line, &json!({}), &mut RecordStats::default()).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
    for (columns, cause) in [
        (json!({"body": "prompt"}), r#"the part comes first, and then its column, as in {"prompt": "body"}"#),
        (json!({"prompt": "a", "completion": "a"}), "gives the column `a` two parts"),
        (json!({"promt": "body"}), "unknown part `promt`"),
        (json!({"text": "a", "completion": "b"}), "both `text` and `completion`"),
    ] {
        let message = format!(
            "{:#}",
            read("{}", &json!({"columns": columns}), &mut RecordStats::default()).unwrap_err()
        );
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_mangled_line_is_refused_or_gives_only_strings_that_it_holds() {
    let mut accepted = 0;
    for random in (0..5000).map(Random::new) {
        let mut line = CHAT.as_bytes().to_vec();
        for edit in 0..=random.below(9, 2) {
            let [to, from] = [0, 4].map(|key| random.below(key + edit, CHAT.len() as u64) as usize);
            line[to] = line[from];
        }
        let line = String::from_utf8(line).unwrap();
        let Ok(Some(Record::Chat(chat))) = read(&line, &json!({}), &mut RecordStats::default()) else {
            continue;
        };
        let plain: Value = serde_json::from_str(&line).unwrap();
        let contents =
            plain["messages"].as_array().unwrap().iter().map(|message| message["content"].as_str().unwrap());
        assert!(contents.eq(chat.turns.iter().map(|turn| &*turn.content)), "{line}");
        accepted += 1;
    }
    assert!(accepted > 500);
}
