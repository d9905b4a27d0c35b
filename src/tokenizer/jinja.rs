//! Jinja with the settings, filters and Python behaviour that transformers gives chat templates.

use std::fmt::Write;

use anyhow::Result;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State};
use serde_json::{Value, json};

use super::BREAK;
use super::metered::Metered;

/// The template's name in messages, and its key in `tokenizer_config.json`.
pub(super) const NAME: &str = "chat_template";
/// While this variable is true, each `{% generation %}` block is written between the two [`GENERATION_DELIMITERS`].
pub(super) const MARK_GENERATION: &str = "mila_mark_generation";
/// The delimiters of a generation block: two noncharacters, which Unicode reserves for a program's internal use.
pub(super) const GENERATION_DELIMITERS: [char; 2] = ['\u{FDD0}', '\u{FDD1}'];

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, why)
}

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    // The fuel only counts instructions. `Budget` enforces the limit.
    environment.set_fuel(Some(u64::from(u32::MAX) << 16));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |why: String| Err::<String, _>(invalid(why)));
    environment
        .add_function("strftime_now", |format: &str| show_time(chrono::Local::now().fixed_offset(), format));
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_filter("string", |value: &minijinja::Value| python_str(value));
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("generation", |state: &State, text: String| {
        let [open, close] = GENERATION_DELIMITERS;
        let is_delimited = state.lookup(MARK_GENERATION).is_some_and(|value| value.is_true());
        if is_delimited { format!("{open}{text}{close}") } else { text }
    });
    environment
}

/// Unlike minijinja's own, this keeps a last line end.
fn indent(text: &str, width: Option<usize>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let margin = " ".repeat(options.get::<Option<usize>>("width")?.or(width).unwrap_or(4));
    let first = options.get::<Option<bool>>("first")?.or(first).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let line = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    };
    Ok(Vec::from_iter(text.split('\n').enumerate().map(line)).join("\n"))
}

/// The compiled template, and whether it has `{% generation %}` blocks.
pub(super) fn compile(source: &str) -> Result<(Metered, bool)> {
    let filtered = generation_as_filter(source);
    Ok((Metered::compile(NAME, &filtered)?, filtered != source))
}

/// `generation` is a tag of transformers' own, so its blocks become filter blocks.
fn generation_as_filter(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => part.replacen("generation", "filter generation", 1),
            "endgeneration" => part.replacen("endgeneration", "endfilter", 1),
            _ => part.to_owned(),
        }
    };
    Vec::from_iter(source.split("{%").map(rewrite)).join("{%")
}

pub(super) fn show_time(time: chrono::DateTime<chrono::FixedOffset>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    match write!(text, "{}", time.format(format)) {
        Ok(()) => Ok(text),
        Err(_) => Err(invalid(format!("`{format}` is not a format of dates"))),
    }
}

/// The options of Python's `json.dumps`.
pub(crate) struct Dumps {
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Default for Dumps {
    fn default() -> Self {
        Self { indent: None, comma: ", ".into(), colon: ": ".into(), sort_keys: false, ensure_ascii: false }
    }
}

fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    const WIDEST_INDENT: usize = 64;
    let mut dumps = Dumps::default();
    if let Some(indent) =
        options.get::<Option<minijinja::Value>>("indent")?.filter(|indent| !indent.is_none())
    {
        let spaces = indent.as_usize().map(|count| " ".repeat(count.min(WIDEST_INDENT)));
        dumps.indent = Some(spaces.unwrap_or_else(|| indent.to_string()));
        dumps.comma = ",".into();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [dumps.comma, dumps.colon] =
            separators.try_into().map_err(|_| invalid("`separators` must be two strings".into()))?;
    }
    dumps.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    dumps.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    options.assert_all_used()?;
    let value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    Ok(dumps.text(&value))
}

impl Dumps {
    pub fn text(&self, value: &Value) -> String {
        self.text_at(value, 0)
    }

    fn text_at(&self, value: &Value, depth: usize) -> String {
        let nested = |value| self.text_at(value, depth + 1);
        let (open, items, close): (_, Vec<String>, _) = match value {
            Value::Array(items) => ('[', items.iter().map(nested).collect(), ']'),
            Value::Object(entries) => {
                let mut entries = Vec::from_iter(entries);
                if self.sort_keys {
                    entries.sort_by_key(|entry| entry.0);
                }
                let entry =
                    |(key, value)| format!("{}{}{}", self.scalar(&json!(key)), self.colon, nested(value));
                ('{', entries.into_iter().map(entry).collect(), '}')
            }
            scalar => return self.scalar(scalar),
        };
        let new_line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let inner = new_line(depth + 1);
        let outer = new_line(depth);
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn scalar(&self, value: &Value) -> String {
        let text = value.to_string();
        if !self.ensure_ascii {
            return text;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
            _ if u32::from(unit) == u32::from(BREAK) => BREAK.to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        text.encode_utf16().map(escape).collect()
    }
}

/// What Python's `str` gives.
fn python_str(value: &minijinja::Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => format!("[{}]", Vec::from_iter(items().map(|item| python_repr(&item))).join(", ")),
        ValueKind::Map => {
            let entry = |key| {
                format!("{}: {}", python_repr(&key), python_repr(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", Vec::from_iter(items().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

fn python_repr(value: &minijinja::Value) -> String {
    let Some(text) = value.as_str() else { return python_str(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match character {
        '\\' | '\n' | '\r' | '\t' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character.is_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    format!("{quote}{}{quote}", String::from_iter(text.chars().map(escape)))
}
