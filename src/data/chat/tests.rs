use serde_json::{Value, json};

use super::*;
use crate::data::record::{Record, RecordStats};
use crate::data::table::parse_line;
use crate::data::{DataConfig, Settings};
use crate::tokenizer::files::CHAT_TEMPLATE;
use crate::tokenizer::{Tokenizer, TokenizerConfig};

fn turns(body: &str, open: &str) -> String {
    format!("{{% for m in messages %}}{body}{{% endfor %}}{{{{ '{open}' if add_generation_prompt }}}}")
}

fn messages(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

/// The text of `record` with its answers in brackets, and the notes. `$` is the end token.
fn shown(template: &str, record: &Value) -> Result<(String, String)> {
    let mut text = TextFiles::of(Some(Tokenizer::make(&TokenizerConfig::byte(), &[], &[])?));
    text.add_end_tokens([u32::from(b'$')]);
    text.set_companion(CHAT_TEMPLATE, template.into());
    let read = Settings::of(&DataConfig::default(), 0)?
        .record(parse_line(&record.to_string())?, &mut RecordStats::default());
    let Some(Record::Chat(chat)) = read? else { panic!("{record} is no chat") };
    let mut notes = BTreeSet::new();
    let Rendered { mut text, answers, needs_end } = ChatRenderer::new(&text)?.render(&chat, &mut notes)?;
    for answer in answers.iter().rev() {
        text.insert(answer.end, ']');
        text.insert(answer.start, '[');
    }
    Ok((text + if needs_end { "+" } else { "" }, notes.into_iter().collect()))
}

#[test]
fn answers_are_found_however_a_template_treats_earlier_turns() {
    let cases = [
        (turns("<{{ m.role[0] }}>{{ m.content }}$;", "<a>"), "<u>A$;<a>[A$];<u>b$;<a>[a$];"),
        (turns("{{ m.role[0] }}:{{ m.content }};", "a:"), "u:A;a:[A;]u:b;a:[a;]+"),
        (
            turns("<{{ m.role[0] }}> {{ m.content }} {{ eos_token }}", "<a>"),
            "<u> A $<a>[ A $]<u> b $<a>[ a $]",
        ),
        // Only the last turn thinks, as Qwen3's does.
        (
            turns("<{{ m.role[0] }}>{{ '?' if loop.last and m.role != 'user' }}{{ m.content }}$;", "<a>"),
            "<u>A$;<a>[A$];<u>b$;<a>[?a$];",
        ),
        // A reply opens with what the history never has, and the answers stand in its role's name.
        (
            turns("<|{{ m.role | title }}|>{{ m.content }}$", "<|Assistant|><think>"),
            "<|User|>A$<|Assistant|>[A$]<|User|>b$<|Assistant|>[a$]",
        ),
        (
            turns(
                "{% if m.role == 'user' %}{{ m.content }}{% else %}{%- generation -%} >{{ m.content }}$ {%- endgeneration %};{% endif %}",
                ">",
            ),
            "A[>A$];b[>a$];",
        ),
    ];
    let chat =
        json!({"messages": messages(&[("user", "A"), (ASSISTANT, "A"), ("user", "b"), (ASSISTANT, "a")])});
    for (template, expected) in cases {
        assert_eq!(shown(&template, &chat).unwrap(), (expected.into(), String::new()));
    }
}

#[test]
fn generation_blocks_leave_out_unwanted_answers_and_reach_the_end_of_a_turn() {
    let template = turns(
        "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}${% endif %}",
        "",
    );
    let mut chat = messages(&[("user", "q"), (ASSISTANT, "bad"), ("user", "q"), (ASSISTANT, "good")]);
    chat[1]["weight"] = 0.into();
    let (text, notes) = shown(&template, &json!({"messages": chat})).unwrap();
    assert_eq!((text, notes), ("qbad$q[good$]".into(), String::new()));
}

#[test]
fn reasoning_and_tools_go_to_the_template_or_else_into_the_text() {
    let call = json!({"type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}});
    let chat = json!({"tools": [{"name": "f"}], "messages": [
        {"role": "user", "content": "q"}, {"role": ASSISTANT, "tool_calls": [call]},
        {"role": "tool", "content": "2"}, {"role": ASSISTANT, "content": "a", "reasoning_content": "r"}]});
    let aware = |arguments: &str| {
        let calls =
            format!("{{% for c in m.tool_calls %}}{{{{ c.function.name + {arguments} }}}}{{% endfor %}}");
        let body = format!("{{{{ m.role[0] }}}}:{{{{ m.reasoning_content }}}}{{{{ m.content }}}}{calls}$");
        format!(
            "{{% if tools is iterable %}}{{{{ tools[0].function.name }}}};{{% endif %}}{}",
            turns(&body, "a:")
        )
    };
    for arguments in ["c.function.arguments | tojson", "c.function.arguments"] {
        assert_eq!(
            shown(&aware(arguments), &chat).unwrap(),
            (r#"f;u:q$a:[f{"x": 1}$]t:2$a:[ra$]"#.into(), String::new())
        );
    }

    let plain = turns("{% if m.role != 'tool' %}{{ m.role[0] }}:{{ m.content }}${% endif %}", "a:");
    let (text, notes) = shown(&plain, &chat).unwrap();
    let expected = [
        "s:You may call these tools:\n<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"f\"}}\n</tools>\n",
        "To call one, answer in this form:\n<tool_call>\n",
        "{\"name\": \"TOOL_NAME\", \"arguments\": {\"ARGUMENT_NAME\": \"VALUE\"}}\n</tool_call>$u:q$",
        "a:[<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>$]",
        "u:<tool_response>\n2\n</tool_response>$a:[<think>\nr\n</think>\n\na$]",
    ];
    assert_eq!(text, expected.concat());
    assert!(
        ["`tools`", "`tool_calls`", "`reasoning_content`"].iter().all(|key| notes.contains(key)),
        "{notes}"
    );
}

#[test]
fn what_a_template_drops_is_refused() {
    let chat = json!({"system": "s", "question": "q", "answer": "a"});
    for (dropped, cause) in [("system", "no place for a `system` message"), (ASSISTANT, "hides where")] {
        let template = turns(&format!("{{{{ m.content ~ '$' if m.role != '{dropped}' }}}}"), "");
        assert!(format!("{:#}", shown(&template, &chat).unwrap_err()).contains(cause), "{cause}");
    }
    // As DeepSeek-R1's does.
    let template = turns("{{ m.content.split('</think>')[-1] }}$", "");
    for answer in
        [json!({"content": "<think>why</think>a"}), json!({"content": "a", "reasoning_content": "why"})]
    {
        let mut chat = json!({"messages": [{"role": "user", "content": "q"}, answer]});
        chat["messages"][1]["role"] = ASSISTANT.into();
        assert!(format!("{:#}", shown(&template, &chat).unwrap_err()).contains("leaves out the reasoning"));
    }
}

/// The expected texts are those of transformers 5.17.
#[test]
fn templates_are_rendered_as_in_python() {
    let cases = [
        (
            "{{ none is iterable }} {{ 'a' is iterable }} {{ [] is iterable }} {{ 1 is iterable }}",
            "False True True False",
        ),
        ("{{ v | tojson }}", r#"{"b": [1, 2.5, {}], "a": "é'<", "c": [], "d": null}"#),
        (
            "{{ v | tojson(indent=2) }}",
            "{\n  \"b\": [\n    1,\n    2.5,\n    {}\n  ],\n  \"a\": \"é'<\",\n  \"c\": [],\n  \"d\": null\n}",
        ),
        (
            "{{ v | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}",
            r#"{"a":"\u00e9'<","b":[1,2.5,{}],"c":[],"d":null}"#,
        ),
        (
            "{{ v }} {{ v.b | string }} {{ true }}",
            r#"{'b': [1, 2.5, {}], 'a': "é'<", 'c': [], 'd': None} [1, 2.5, {}] True"#,
        ),
        (
            "{{ 'a\\n\\nb\\n' | indent(2, first=true) }}{{ 'a\\n\\nb' | indent(blank=true) }}",
            "  a\n\n  b\na\n    \n    b",
        ),
        ("a\n  {%   generation %}\nb{{ 1 }}\n  {%- endgeneration -%}\n c", "a\nb1c"),
    ];
    let variables = json!({"v": {"b": [1, 2.5, {}], "a": "é'<", "c": [], "d": null}});
    for (source, expected) in cases {
        let mut text = TextFiles::default();
        text.set_companion(CHAT_TEMPLATE, source.into());
        let rendered =
            ChatTemplate::of(&text).unwrap().render_with(&[], variables.as_object().unwrap(), false);
        assert_eq!(rendered.unwrap(), expected);
    }
}

/// Past a few turns, answers are found from excerpts. The expected text is built here a turn at a time.
#[test]
fn the_answers_of_a_long_chat_are_found_as_in_a_short_one() {
    type Opening = fn(usize, bool) -> String;
    let table: [(&str, Opening); 3] = [
        ("", |_, _| String::new()),
        (
            "{{ '?' if loop.last and m.role != 'user' }}",
            |_, is_last| if is_last { "?".into() } else { String::new() },
        ),
        ("{{ loop.index0 if m.role != 'user' }}", |index, _| index.to_string()),
    ];
    for (extra, opening) in table {
        let template = turns(&format!("<{{{{ m.role[0] }}}}>{extra}{{{{ m.content }}}}$;"), "<a>");
        let mut chat = Vec::new();
        let mut expected = String::new();
        for turn in 0..40 {
            let [question, answer] = [3, 5].map(|cycle| "ab".repeat(1 + turn % cycle));
            let is_learnt = turn % 7 != 3;
            chat.push(json!({"role": "user", "content": question}));
            chat.push(json!({"role": ASSISTANT, "content": answer, "weight": u8::from(is_learnt)}));
            let [open, close] = if is_learnt { ["[", "]"] } else { ["", ""] };
            expected +=
                &format!("<u>{question}$;<a>{open}{}{answer}${close};", opening(2 * turn + 1, turn == 39));
        }
        assert_eq!(shown(&template, &json!({"messages": chat})).unwrap().0, expected, "{extra}");
    }
}

#[test]
fn calls_are_learnt_and_their_results_are_not() {
    let call = json!({"type": "function", "function": {"name": "f", "arguments": {"x": 1}}});
    let chat = json!({"messages": [
        {"role": "user", "content": "q"}, {"role": ASSISTANT, "tool_calls": [call]},
        {"role": "tool", "content": "2"}, {"role": ASSISTANT, "content": "a"}]});
    let calls =
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}";
    // One refuses a result without a call, as gpt-oss's does. One writes it within the call's turn, as Gemma 4's does.
    let strict = "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}";
    let result = "{{ loop.nextitem.content ~ ';' if m.tool_calls and not loop.last }}";
    let table = [
        (
            format!("{strict}{{{{ m.role[0] }}}}:{{{{ m.content }}}}{calls}$"),
            r#"u:q$a:[f{"x": 1}$]t:2$a:[a$]"#,
        ),
        (
            format!(
                "{{% if m.role != 'tool' %}}{{{{ m.role[0] }}}}:{{{{ m.content }}}}{calls}${result}{{% endif %}}"
            ),
            r#"u:q$a:[f{"x": 1}$]2;a:[a$]"#,
        ),
    ];
    for (body, expected) in table {
        assert_eq!(shown(&turns(&body, "a:"), &chat).unwrap().0, expected);
    }
}
