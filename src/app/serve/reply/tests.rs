use std::sync::Arc;

use mila_core::Random;
use serde_json::{Value, json};

use super::*;
use crate::app::serve::fields::Fields;
use crate::app::serve::format::Format;
use crate::app::serve::tools::Tools;
use crate::data::ChatRenderer;
use crate::infer::Constraint;
use crate::tokenizer::files::{CHAT_TEMPLATE, TextFiles};
use crate::tokenizer::{Tokenizer, TokenizerConfig};

/// How each family's template shows the calls `m.tool_calls`, and the special tokens that it has for them.
const HERMES: (&str, &[&str]) = (
    r#"{% for c in m.tool_calls %}{{ '\n' if not loop.first }}<tool_call>{{ '\n' }}{{ c.function | tojson }}{{ '\n' }}</tool_call>{% endfor %}"#,
    &[],
);
const QWEN_3_5: (&str, &[&str]) = (
    "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}<tool_call>\n<function={{ c.function.name }}>\n\
     {% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}\
     </function>\n</tool_call>{% endfor %}",
    &[],
);
const LLAMA: (&str, &[&str]) = (
    r#"{% for c in m.tool_calls %}{{ raise_exception('one call') if not loop.first }}{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"#,
    &[],
);
const MISTRAL: (&str, &[&str]) = (
    r#"{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]{% endif %}"#,
    &["[TOOL_CALLS]"],
);
const LFM2: (&str, &[&str]) = ("", &["<|tool_call_start|>", "<|tool_call_end|>"]);
const GRANITE: (&str, &[&str]) = ("{# <|tool_call|> #}", &["<|tool_call|>"]);
const NO_TOOLS: (&str, &[&str]) = ("", &[]);

struct Model {
    tokenizer: Tokenizer,
    grammars: Grammars,
}

impl Model {
    fn new((calls, tokens): (&str, &[&str])) -> Self {
        let special = json!({"additional_special_tokens": ([tokens, &["<|end|>", "</think>"]].concat())});
        let tokenizer = Tokenizer::make(&TokenizerConfig::byte(), &[], &[]).unwrap();
        let tokenizer = tokenizer.with_tokens_of(special.as_object().unwrap(), usize::MAX).unwrap();
        let mut text = TextFiles::of(Some(tokenizer.clone()));
        let template = format!(
            "{{% for m in messages %}}{{{{ m.role }}}}:{{{{ m.content }}}}{calls}<|end|>{{% endfor %}}"
        );
        text.set_companion(CHAT_TEMPLATE, template);
        Self {
            grammars: Grammars::new(&tokenizer, ChatRenderer::new(&text).unwrap().call_format()),
            tokenizer,
        }
    }

    fn prepare(&self, request: &Value, reasoning: Reasoning) -> Result<(Option<Constraint>, Layout), String> {
        let mut fields = Fields::of_body(request.to_string().as_bytes()).unwrap();
        let tools = Tools::read(&mut fields).unwrap();
        let format = Format::read(&mut fields).unwrap();
        self.grammars.of_reply(reasoning, format.as_ref(), tools.as_ref()).map_err(|error| error.message)
    }

    /// `[reasoning, content, [name, arguments]...]` of `text`, or null if the model can't write that. It must read the
    /// same wherever it is cut.
    fn read(&self, request: &Value, reasoning: Reasoning, text: &str) -> Value {
        let (constraint, layout) = self.prepare(request, reasoning).unwrap();
        if constraint.is_some_and(|constraint| !constraint.accepts(&self.tokenizer.encode(text).unwrap())) {
            return Value::Null;
        }
        let layout = Arc::new(layout);
        let stops: Vec<String> = serde_json::from_value(request["stop"].clone()).unwrap_or_default();
        let whole = Reader::new(layout.clone(), stops.clone()).push(text, true);
        for (seed, share) in [1.0, 0.5, 0.2, 0.1].into_iter().enumerate() {
            let mut reader = Reader::new(layout.clone(), stops.clone());
            let mut pieces = Reply::default();
            let mut start = 0;
            for (at, _) in
                text.char_indices().filter(|(at, _)| Random::new(seed as u64).uniform(*at as u64) < share)
            {
                pieces.append(reader.push(&text[start..at], false));
                start = at;
            }
            pieces.append(reader.push(&text[start..], true));
            assert_eq!(pieces, whole, "{text:?}");
        }
        let call = |call: &Call| json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()]);
        [json!(whole.reasoning), json!(whole.content)]
            .into_iter()
            .chain(whole.calls.iter().map(call))
            .collect()
    }
}

fn with_tools(parameters: &Value, more: Value) -> Value {
    let tool =
        |name, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let mut request = json!({"tools": [tool("get", parameters), tool("get_all", &Value::Null)]});
    mila_nn::json::merge(&mut request, &more);
    request
}

fn city() -> Value {
    let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}});
    json!({"properties": properties, "required": ["city"], "x-order": 1})
}

#[test]
fn each_family_calls_in_its_own_format() {
    let first = r#"{"name": "get", "arguments": {"city": "a\"}), é", "days": 2}}"#;
    let second = r#"{"name": "get_all", "arguments": {}}"#;
    let hermes = format!("<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>");
    let table = [
        (HERMES, hermes.clone()),
        (NO_TOOLS, hermes),
        (MISTRAL, format!("[TOOL_CALLS][{first}, {second}]")),
        (GRANITE, format!("<|tool_call|>[{first}, {second}]")),
        (GRANITE, format!("<tool_call>[{first}, {second}]")),
        (LFM2, r#"<|tool_call_start|>[get(city="a\"}), é", days=2), get_all()]<|tool_call_end|>"#.into()),
        (
            QWEN_3_5,
            "<tool_call>\n<function=get>\n<parameter=city>\na\"}), é\n</parameter>\n<parameter=days>\n2\n</parameter>\n\
             </function>\n</tool_call>\n<tool_call>\n<function=get_all>\n</function>\n</tool_call>"
                .into(),
        ),
    ];
    let calls = [json!(["get", {"city": "a\"}), é", "days": 2}]), json!(["get_all", {}])];
    for (family, text) in table {
        let model = Model::new(family);
        let read =
            |more: Value, text: &str| model.read(&with_tools(&city(), more), Reasoning::Possible, text);
        let reply = |reasoning: &str, content: &str| json!([reasoning, content, calls[0], calls[1]]);
        for choice in ["auto", "required"] {
            let more = || json!({"tool_choice": choice});
            assert_eq!(read(more(), &text), reply("", ""), "{text}");
            assert_eq!(
                read(more(), &format!("<think>\n{text}\n</think>\n\n{text}")),
                reply(&text, ""),
                "{text}"
            );
            for (right, wrong) in [("get_all", "get_any"), ("2", "2.5"), ("city", "town"), ("days", "hours")]
            {
                assert_eq!(read(more(), &text.replace(right, wrong)), Value::Null, "{text}: {wrong}");
            }
        }
        assert_eq!(read(json!({}), &format!("I will look.\n\n{text}")), reply("", "I will look."), "{text}");
        let stopping = || json!({"stop": ["\n", "get", "look.!"]});
        assert_eq!(
            read(stopping(), &format!("<think>\n</think>I look.\n{text}")),
            reply("", "I look."),
            "{text}"
        );
        assert_eq!(read(stopping(), &format!("I get it.{text}")), json!(["", "I "]), "{text}");
        assert_eq!(read(json!({}), " No <tool \n"), json!(["", " No <tool \n"]));
        assert_eq!(read(json!({"tool_choice": "required"}), "No."), Value::Null);
        assert_eq!(read(json!({"tool_choice": "none"}), "<think>a</think>No <b>."), json!(["a", "No <b>."]));
        let allowed = json!({"mode": "auto", "tools": [{"type": "function", "function": {"name": "get"}}]});
        for more in [
            json!({"tool_choice": "none"}),
            json!({"parallel_tool_calls": false}),
            json!({"tool_choice": {"type": "function", "function": {"name": "get"}}}),
            json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}),
        ] {
            assert_eq!(read(more.clone(), &text), Value::Null, "{text}: {more}");
        }
        let as_json = || json!({"response_format": {"type": "json_object"}});
        let quoting = json!({"a": text.split(['\n', '"']).next()}).to_string();
        assert_eq!(read(as_json(), &text), reply("", ""), "{text}");
        assert_eq!(read(as_json(), &quoting), json!(["", quoting]));
        assert_eq!(read(as_json(), "No."), Value::Null);
    }
}

#[test]
fn a_call_that_is_bare_json_opens_its_reply() {
    let model = Model::new(LLAMA);
    let call = r#"{"name": "get", "parameters": {"city": "Oslo"}}"#;
    for (text, expected) in [
        (call.to_owned(), json!(["", "", ["get", {"city": "Oslo"}]])),
        (format!("Write {call}"), json!(["", format!("Write {call}")])),
        (r#"{"age": 3}"#.into(), json!(["", r#"{"age": 3}"#])),
        (call.repeat(2), Value::Null),
    ] {
        assert_eq!(
            model.read(&with_tools(&city(), json!({})), Reasoning::Unexpected, &text),
            expected,
            "{text}"
        );
    }
}

#[test]
fn an_argument_that_is_written_apart_gets_the_type_of_its_schema() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}], "default": null});
    let point = json!({"type": "object", "properties": {"x": {"$ref": "#/$defs/unit"}}});
    // A schema, a value between tags and as a keyword, and what both mean.
    let table = [
        (json!({"type": "string"}), "12", "\"12\"", Some(json!("12"))),
        (json!({"type": "string"}), "", "\"\"", Some(json!(""))),
        (json!({"type": "string"}), " a\n</b>\n", r#"" a\n</b>\n""#, Some(json!(" a\n</b>\n"))),
        (optional.clone(), "None", "None", Some(Value::Null)),
        (optional, "True", "\"True\"", Some(json!("True"))),
        (json!({"type": "boolean"}), "True", "True", Some(json!(true))),
        (json!({"type": "boolean"}), "false", "false", Some(json!(false))),
        (json!({"type": ["integer", "string"]}), "7", "7", Some(json!(7))),
        (json!({"type": ["integer", "string"]}), "7.5", "\"7.5\"", Some(json!("7.5"))),
        (json!({}), "[1, \")\"]", "[1, \")\"]", Some(json!([1, ")"]))),
        (json!({"$ref": "#/$defs/unit"}), "mm", "\"mm\"", Some(json!("mm"))),
        (json!({"$ref": "#/$defs/unit"}), "m", "\"m\"", Some(json!("m"))),
        (point.clone(), r#"{"x": "m"}"#, r#"{"x": "m"}"#, Some(json!({"x": "m"}))),
        (json!({"type": "string", "maxLength": 2}), "\"ab\"", "\"ab\"", Some(json!("ab"))),
        (json!({"type": "string", "maxLength": 2}), "\"abc\"", "\"abc\"", None),
        (json!({"$ref": "#/$defs/unit"}), "km", "\"km\"", None),
        (point, r#"{"x": "km"}"#, r#"{"x": "km"}"#, None),
        (json!({"type": "integer"}), "None", "None", None),
        (json!({"type": "boolean", "const": false}), "True", "True", None),
    ];
    let [tags, keywords] = [QWEN_3_5, LFM2].map(Model::new);
    for (schema, tagged, keyword, expected) in table {
        let listed = json!({"properties": {"before": {}, "a": schema}, "required": ["a"]});
        for mut parameters in [listed, json!({"additionalProperties": schema})] {
            parameters["$defs"] = json!({"unit": {"type": "string", "enum": ["m", "mm"], "title": "Unit"}});
            let request = with_tools(&parameters, json!({"tool_choice": "required"}));
            let expected =
                expected.as_ref().map_or(Value::Null, |value| json!(["", "", ["get", {"a": value}]]));
            let text = format!(
                "<tool_call>\n<function=get>\n<parameter=a>\n{tagged}\n</parameter>\n</function>\n</tool_call>"
            );
            assert_eq!(tags.read(&request, Reasoning::Unexpected, &text), expected, "{parameters}: {tagged}");
            let text = format!("<|tool_call_start|>[get(a={keyword})]<|tool_call_end|>");
            assert_eq!(
                keywords.read(&request, Reasoning::Unexpected, &text),
                expected,
                "{parameters}: {keyword}"
            );
        }
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_wherever_a_call_must_fit_it() {
    let parameters = json!({"properties": {"a": {"type": "array", "items": {"const": 1}, "uniqueItems": true}}, "required": ["a"]});
    let mut strict = with_tools(&parameters, json!({}));
    strict["tools"][0]["function"]["strict"] = true.into();
    for (family, text) in [
        (HERMES, "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"a\": [1]}}\n</tool_call>"),
        (LFM2, "<|tool_call_start|>[get(a=[1])]<|tool_call_end|>"),
    ] {
        let model = Model::new(family);
        for request in [&strict, &with_tools(&parameters, json!({"tool_choice": "required"}))] {
            let error = model.prepare(request, Reasoning::Unexpected).err().unwrap();
            assert!(
                error.contains("tools[0].function.parameters") && error.contains("uniqueItems"),
                "{error}"
            );
        }
        let read = |text: &str| model.read(&with_tools(&parameters, json!({})), Reasoning::Unexpected, text);
        assert_eq!(read(text), json!(["", "", ["get", {"a": [1]}]]));
        assert_eq!(read(&text.replace("[1]", "[2]")), Value::Null);
        // Of a schema that can't even be read, the names and the plain types are left.
        let broken =
            json!({"properties": {"a": {"type": "array", "items": {"pattern": "("}}}, "required": ["a"]});
        let read = |text: &str| model.read(&with_tools(&broken, json!({})), Reasoning::Unexpected, text);
        assert_eq!(read(text), json!(["", "", ["get", {"a": [1]}]]));
        assert_eq!(read(&text.replace("[1]", "1")), Value::Null);
    }
    let unknown = Model::new(("{% for c in m.tool_calls %}<call {{ c.function.name }} />{% endfor %}", &[]));
    assert!(
        unknown
            .prepare(&with_tools(&city(), json!({})), Reasoning::Unexpected)
            .err()
            .unwrap()
            .contains("can't read")
    );
}

#[test]
fn reasoning_comes_apart_from_the_answer() {
    use Reasoning::{Open, Possible, Unexpected};
    let model = Model::new(NO_TOOLS);
    let as_json = json!({"response_format": {"type": "json_object"}});
    let free = json!({});
    for (request, reasoning, text, expected) in [
        (&free, Unexpected, "\n<think>\na < b\n</think>\n\nYes \n", json!(["a < b", "Yes \n"])),
        (&free, Open, "a\n\nb</think>c</think>", json!(["a\n\nb", "c</think>"])),
        (&free, Open, "cut short </thi", json!(["cut short </thi", ""])),
        (&free, Possible, " <thin", json!(["", " <thin"])),
        (&free, Possible, "a <think>b</think>", json!(["", "a <think>b</think>"])),
        (&as_json, Open, "{ no\n</think>\n\n{}", json!(["{ no", "{}"])),
        (&as_json, Open, "{}", Value::Null),
        (
            &json!({"structured_outputs": {"regex": ".*"}}),
            Unexpected,
            "<think>a</think>",
            json!(["", "<think>a</think>"]),
        ),
        (&as_json, Possible, "<think></think>{}", json!(["", "{}"])),
        (&as_json, Possible, "{}", json!(["", "{}"])),
        (&as_json, Possible, "<think></think>\n\n\n\n\n{}", Value::Null),
        (&as_json, Unexpected, "<think></think>{}", Value::Null),
        (&as_json, Unexpected, "{\"a\": \"<|end|>\"}", Value::Null),
        (&with_tools(&city(), json!({})), Open, "a</think>\nb", json!(["a", "b"])),
    ] {
        assert_eq!(model.read(request, reasoning, text), expected, "{text:?}");
    }
}

#[test]
fn a_format_allows_only_values_that_exist() {
    let model = Model::new(NO_TOOLS);
    let fits = |schema: Value, value: &str| {
        let request = json!({"structured_outputs": {"json": schema}});
        !model.read(&request, Reasoning::Unexpected, value).is_null()
    };
    for year in [0, 4, 100, 1900, 2000, 2023, 2024] {
        for (month, day) in [(1, 31), (2, 28), (2, 29), (2, 30), (4, 31), (12, 29)] {
            let exists = year > 0 && chrono::NaiveDate::from_ymd_opt(year, month, day).is_some();
            let date = format!("{year:04}-{month:02}-{day:02}");
            assert_eq!(
                fits(json!({"type": "string", "format": "date"}), &format!("\"{date}\"")),
                exists,
                "{date}"
            );
        }
    }
    for (format, text, is_valid) in [
        ("date-time", "2024-02-29T10:10:59Z", true),
        ("date-time", "2023-02-29T10:10:59Z", false),
        ("date-time", "2024-02-29T10:10:60Z", false),
        ("time", "10:10:59Z", true),
        ("time", "10:10:60Z", false),
        ("uuid4", "12345678-1234-4234-8234-123456789abc", true),
        ("uuid4", "12345678-1234-1234-8234-123456789abc", false),
        ("path", "a/b", true),
    ] {
        assert_eq!(
            fits(json!({"type": "string", "format": format}), &format!("\"{text}\"")),
            is_valid,
            "{text}"
        );
    }
    assert!(fits(json!({"const": 9_007_199_254_740_991u64}), "9007199254740991"));
    assert!(!fits(json!({"properties": {}}), "1"));
}
