//! The limits on a chat template's work and text.

use mila::{LanguageModel, Message};
use serde_json::json;

use crate::common::command::fail;
use crate::common::runs::TEMPLATE;
use crate::common::{assert_refused, cpu};
use crate::*;

const LOOPS: &str = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";

fn trained() -> Scratch {
    let scratch = Scratch::new();
    scratch.train("run", &["tokenizer=byte", "train.steps=1", "model.context=64"]).unwrap();
    scratch
}

/// A template that does `step` to `n.x` 9,999 times.
fn repeating(start: &str, step: &str) -> String {
    format!("{{% set n = namespace(x={start}) %}}{{% for _ in range(9999) %}}{step}{{% endfor %}}")
}

#[test]
fn whatever_runs_away_is_refused_at_a_limit() {
    let scratch = trained();
    let text = |next: &str| (repeating("'ab'", &format!("{{% set n.x = {next} %}}")), "passes the limit of");
    let list =
        |next: &str| (repeating("[1, 2]", &format!("{{% set n.x = {next} %}}")), "passes the limit of");
    let table = [
        (LOOPS.into(), "steps of work"),
        (LOOPS.replacen("{% endfor", "text{% endfor", 1), "passes the limit of"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}"
                .into(),
            "steps of work",
        ),
        text("n.x ~ n.x"),
        text("n.x + n.x"),
        text("n.x * 2"),
        text("n.x | replace('a', 'aa')"),
        text("n.x.replace('', n.x)"),
        text("[n.x, n.x] | join"),
        text("n.x.join(n.x)"),
        text("n.x | tojson"),
        text("'%s%s' | format(n.x, n.x)"),
        (repeating("'ab'", "{% set y %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = y %}"), "bytes of text"),
        list("n.x + n.x"),
        list("[n.x, n.x]"),
        list("{'a': n.x, 'b': n.x}"),
        (repeating("[]", "{% set n.x = [n.x] %}"), "levels of nested values"),
        (
            repeating("0", "{% set m = namespace() %}{% set m.x = n.x %}{% set n.x = m %}"),
            "levels of nested values",
        ),
        (repeating("0", "{% set n.x = n %}"), "levels of nested values"),
        ("{{ 'ab' * 50000000 }}".into(), "bytes of text"),
        ("{{ 'a\nb' | indent(9999999999) }}".into(), "bytes of text"),
        ("{{ '%9999999999s' | format('a') }}".into(), "bytes of text"),
        ("{{ [1] | batch(9999999999, 0) | list }}".into(), "bytes of text"),
        ("{{ [1] | slice(9999999999) | list }}".into(), "bytes of text"),
        (format!("{{{{ 1{} }}}}", " + 1".repeat(100_000)), "2000 words and signs"),
        ("text".repeat(300_000), "1 MiB"),
    ];
    for (template, cause) in table {
        scratch.write("run/chat_template.jinja", &template);
        let model = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
        assert_refused(model.encode_chat(&[Message::new("user", "a")]), cause);
    }
}

#[test]
fn no_chain_of_values_outgrows_the_stack() {
    let scratch = trained();
    let steps = [
        "{% set last = n.x %}{% set next = namespace() %}{% set last.next = next %}{% set n.x = next %}",
        "{% set last = n.x %}{% macro f() %}{{ last }}{% endmacro %}{% set n.x = f %}",
    ];
    for step in steps {
        let template = repeating("namespace()", step).replace("9999", "99999");
        scratch.write("run/chat_template.jinja", template + "a");
        let ids = LanguageModel::open(scratch.path("run"), &cpu())
            .unwrap()
            .encode_chat(&[Message::new("user", "")]);
        match ids {
            Ok(ids) => assert_eq!(ids, [97]),
            Err(error) => assert!(error.to_string().contains("chat template"), "{error}"),
        }
    }
}

#[test]
fn the_limits_grow_with_the_messages() {
    let scratch = trained();
    scratch.write("run/chat_template.jinja", TEMPLATE);
    let model = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
    for (count, bytes) in [(1, 4 << 20), (50_000, 30)] {
        let messages = vec![Message::new("user", "a".repeat(bytes)); count];
        assert_eq!(model.encode_chat(&messages).unwrap().len(), count * (bytes + 3) + 2);
    }
}

#[test]
fn no_command_hangs_on_a_template() {
    let scratch = trained();
    // The second passes the simple chats that a template is tried on first.
    let late = format!("{{% if 'bomb' in messages[0].content %}}{LOOPS}{{% endif %}}{TEMPLATE}");
    let record =
        json!({"messages": [{"role": "user", "content": "bomb"}, {"role": "assistant", "content": "a"}]});
    scratch.write("a.jsonl", format!("{record}\n").repeat(9));
    for template in [LOOPS, &late] {
        scratch.write("run/chat_template.jinja", template);
        for line in ["train tiny.json --init run --data a.jsonl", "eval run --data a.jsonl"] {
            assert!(fail(&scratch, line).contains("steps of work"), "{line}");
        }
        scratch.write("asked", "bomb");
        let said =
            outcome(command(&scratch, "chat run").stdin(std::fs::File::open(scratch.path("asked")).unwrap()));
        assert!(said.status == Some(1) && said.stderr.contains("steps of work"), "{}", said.stderr);
    }
    #[cfg(feature = "serve")]
    {
        let served = common::http::Served::of(scratch, |_| {});
        let ask = |content: &str| {
            let request = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
            served.client.post(common::http::CHAT, &request)
        };
        assert!(ask("bomb").error(400)["message"].to_string().contains("steps of work"));
        assert_eq!(ask("hello").status, 200);
    }
}
