//! How a model writes tool calls. A chat template that can show calls is asked, by rendering some.

use regex::Regex;
use serde_json::{Map, Value, json};

use super::{ChatTemplate, Dumps, PLACEHOLDER};

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ArgumentStyle {
    /// `{"city": "Oslo", "days": 2}`
    Json,
    /// `city="Oslo", days=2`, as LFM2 does.
    Keywords,
    /// Each as `<parameter=city>`, its value and `</parameter>`, on three lines, as Qwen3.5 does.
    Tags,
}

/// The text of a reply's calls: `open`, then for each a name, `after_name` and its arguments, and last `close`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallFormat {
    pub open: String,
    pub after_name: String,
    pub arguments: ArgumentStyle,
    /// What stands between one call's arguments and the next one's name, if a reply can have several.
    pub between: Option<String>,
    pub close: String,
    /// What the model may write in place of the tag that `open` starts with.
    pub other_tag: Option<&'static str>,
}

/// The format of Hermes and Qwen, which most models can follow.
impl Default for CallFormat {
    fn default() -> Self {
        let open = "<tool_call>\n{\"name\": \"";
        let close = "}\n</tool_call>";
        Self::new([open, "\", \"arguments\": ", &format!("{close}\n{open}"), close], ArgumentStyle::Json)
    }
}

impl CallFormat {
    fn new([open, after_name, between, close]: [&str; 4], arguments: ArgumentStyle) -> Self {
        Self {
            open: open.into(),
            after_name: after_name.into(),
            arguments,
            between: Some(between.into()),
            close: close.into(),
            other_tag: None,
        }
    }

    /// The format of a model whose template can't show calls. Its own tokens tell those of LFM2 and Granite 3.
    pub fn by_tokens(template: &ChatTemplate) -> Self {
        if template.has_token("<|tool_call_start|>") {
            Self::new(["<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>"], ArgumentStyle::Keywords)
        } else if template.has_token("<|tool_call|>") && template.mentions("<|tool_call|>") {
            let texts = ["<|tool_call|>[{\"name\": \"", "\", \"arguments\": ", "}, {\"name\": \"", "}]"];
            // Granite 3.1 spells its tag in plain text, whatever its template asks for.
            Self { other_tag: Some("<tool_call>"), ..Self::new(texts, ArgumentStyle::Json) }
        } else {
            Self::default()
        }
    }

    /// The format in which `template` shows calls, unless its arguments are in no known style. With `text_arguments`,
    /// it is given them as JSON text.
    #[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only the server reads calls"))]
    pub fn shown_by(template: &ChatTemplate, text_arguments: bool) -> Option<Self> {
        const NAME: &str = "telltale";
        const ID: &str = "call00001";
        let render = |answer: Value| {
            template.render_with(&[json!({"role": "user", "content": "?"}), answer], &Map::new(), false).ok()
        };
        let plain = render(json!({"role": "assistant", "content": PLACEHOLDER}))?;
        let (before, after) = plain.rsplit_once(PLACEHOLDER)?;
        let shown = |count: usize| {
            let arguments = json!({"a": "v", "b": 7});
            let arguments = if text_arguments { Dumps::default().text(&arguments).into() } else { arguments };
            let call =
                json!({"id": ID, "type": "function", "function": {"name": NAME, "arguments": arguments}});
            let whole = render(json!({"role": "assistant", "content": "", "tool_calls": vec![call; count]}))?;
            let calls = whole.strip_prefix(before).or_else(|| whole.strip_prefix(before.trim_end()))?;
            // Mistral's templates add an id, which the model itself does not write.
            Some(calls.strip_suffix(after)?.replace(&format!(", \"id\": \"{ID}\""), ""))
        };
        let one = shown(1)?;
        let (open, rest) = one.split_once(NAME)?;
        let styles = [
            (ArgumentStyle::Json, r#"\{\s*"a": ?"v",\s*"b": ?7\s*\}"#),
            (ArgumentStyle::Keywords, r#"a=["']v["'], b=7"#),
            (ArgumentStyle::Tags, "<parameter=a>\nv\n</parameter>\n<parameter=b>\n7\n</parameter>\n"),
        ];
        let (arguments, found) = styles
            .into_iter()
            .find_map(|(style, pattern)| Some((style, Regex::new(pattern).ok()?.find(rest)?)))?;
        let after_name = &rest[..found.start()];
        let close = &rest[found.end()..];
        let first = &one[..one.len() - close.len()];
        let between = shown(2)
            .and_then(|two| Some(two.strip_prefix(first)?.strip_suffix(rest)?.strip_suffix(NAME)?.into()));
        let is_delimited = !open.trim().is_empty() && !after_name.is_empty();
        is_delimited.then(|| Self {
            open: open.trim_start().into(),
            after_name: after_name.into(),
            arguments,
            between,
            close: close.into(),
            other_tag: None,
        })
    }

    /// The text of `calls`, each of which is `{"function": {"name": ..., "arguments": ...}}`.
    pub fn write(&self, calls: &[Value]) -> String {
        let call = |call: &Value| {
            let function = &call["function"];
            let name = function["name"].as_str().unwrap_or_default();
            format!("{name}{}{}", self.after_name, self.write_arguments(&function["arguments"]))
        };
        let between = self.between.clone().unwrap_or_else(|| format!("{}{}", self.close, self.open));
        format!("{}{}{}", self.open, Vec::from_iter(calls.iter().map(call)).join(&between), self.close)
    }

    fn write_arguments(&self, arguments: &Value) -> String {
        let json = |value: &Value| Dumps::default().text(value);
        let python = |value: &Value| match value {
            Value::Null => "None".into(),
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            other => json(other),
        };
        let tag = |(key, value): (&String, &Value)| {
            format!(
                "<parameter={key}>\n{}\n</parameter>\n",
                value.as_str().map_or_else(|| python(value), String::from)
            )
        };
        match (self.arguments, arguments.as_object()) {
            (ArgumentStyle::Json, _) | (_, None) => json(arguments),
            (ArgumentStyle::Keywords, Some(entries)) => {
                Vec::from_iter(entries.iter().map(|(key, value)| format!("{key}={}", python(value))))
                    .join(", ")
            }
            (ArgumentStyle::Tags, Some(entries)) => entries.iter().map(tag).collect(),
        }
    }
}
