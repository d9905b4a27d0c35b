//! Taking a reply's text apart as it comes, into its reasoning, its content and its calls.
//!
//! Text that may yet turn out to be a tag is held back, so nothing that was given out is ever taken back. The calls are
//! well formed, as the grammar allowed nothing else.

use std::sync::Arc;

use serde_json::json;

use super::arguments::{CLOSE_TAG, END_OF_KEY, OPEN_TAG};
use super::{Calls, END_THINK, Layout, Reasoning, THINK, triggers};
use crate::infer::stop::StreamedText;
use crate::tokenizer::ArgumentStyle;

/// A reply, or what some more of its text adds to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::app::serve) struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::app::serve) struct Call {
    /// Its place among the reply's calls.
    pub index: usize,
    /// Only the part with which a call starts has its name.
    pub name: Option<String>,
    /// The text of a JSON object, or the next piece of that.
    pub arguments: String,
}

impl Reply {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn append(&mut self, more: Self) {
        self.reasoning += &more.reasoning;
        self.content += &more.content;
        for call in more.calls {
            self.push_call(call);
        }
    }

    fn push_call(&mut self, call: Call) {
        match self.calls.last_mut().filter(|last| last.index == call.index) {
            Some(last) => last.arguments += &call.arguments,
            None => self.calls.push(call),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It is not yet known whether the reply opens with reasoning.
    Start,
    /// Whitespace is dropped before reasoning, and before the answer that follows reasoning.
    BeforeReasoning,
    Reasoning,
    AfterReasoning,
    /// It is not yet known whether the answer opens with a call.
    BeforeAnswer,
    Content,
    /// The content has come to a stop string.
    Stopped,
    /// Within the format's `open`.
    Opening,
    Name,
    /// Within arguments that are one JSON object.
    Object,
    /// Before an argument that is written apart, or after the last.
    Key,
    Value,
    /// Within the format's `between` or `close`.
    AfterCall,
}

/// Where a JSON text is, as far as it matters for finding its end.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    fn push(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = true,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    fn is_outside(&self) -> bool {
        self.depth == 0 && !self.is_in_string
    }
}

/// Reads one reply.
pub(in crate::app::serve) struct Reader {
    layout: Arc<Layout>,
    state: State,
    /// The text that has come and is not yet understood.
    pending: String,
    /// The content so far, and the stop strings that end it. They are not looked for in reasoning or in calls.
    content: StreamedText,
    stops: Vec<String>,
    /// What the current piece of text has added.
    new: Reply,
    calls: usize,
    /// These describe the call that is being read.
    name: String,
    arguments: usize,
    key: String,
    value: String,
    nesting: Nesting,
}

/// Where the longest end of `text` starts that `tag` starts with.
fn start_of_partial(text: &str, tag: &str) -> usize {
    let earliest = text.len().saturating_sub(tag.len());
    (earliest..text.len())
        .find(|&at| text.get(at..).is_some_and(|end| tag.starts_with(end)))
        .unwrap_or(text.len())
}

impl Reader {
    pub fn new(layout: Arc<Layout>, stops: Vec<String>) -> Self {
        Self {
            state: match layout.reasoning {
                Some(Reasoning::Open) => State::BeforeReasoning,
                Some(_) => State::Start,
                None => State::BeforeAnswer,
            },
            content: StreamedText::default(),
            stops,
            layout,
            pending: String::new(),
            new: Reply::default(),
            calls: 0,
            name: String::new(),
            arguments: 0,
            key: String::new(),
            value: String::new(),
            nesting: Nesting::default(),
        }
    }

    /// What `text` adds to the reply. The last text also releases what was held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Reply {
        self.pending += text;
        self.content.begin_step();
        let layout = self.layout.clone();
        while let Some(next) = self.advance(layout.calls.as_ref()) {
            self.state = next;
        }
        if is_last {
            match self.state {
                State::Reasoning => self.new.reasoning += self.pending.trim_end(),
                State::Start | State::BeforeAnswer | State::Content => {
                    if self.content.push(&self.pending, &self.stops) {
                        self.state = State::Stopped;
                    }
                    self.content.end();
                }
                _ => {}
            }
        }
        self.new.content = self.content.delta().into();
        std::mem::take(&mut self.new)
    }

    /// Whether the content has ended at a stop string.
    pub fn has_stopped(&self) -> bool {
        self.state == State::Stopped
    }

    fn take(&mut self, bytes: usize) -> String {
        self.pending.drain(..bytes).collect()
    }

    /// Whether the pending text starts with `tag`, after any whitespace. It is `None` while that is still open.
    fn opens_with(&self, tag: &str) -> Option<bool> {
        let text = self.pending.trim_start();
        (text.starts_with(tag) || !tag.starts_with(text)).then_some(text.starts_with(tag))
    }

    /// Drops the pending text up to the end of `tag`, and gives what stood before that tag.
    fn take_through(&mut self, tag: &str) -> Option<String> {
        let before = self.take(self.pending.find(tag)?);
        self.take(tag.len());
        Some(before)
    }

    /// Takes the text that is certain to stand before any of `tags`, and before the whitespace that precedes that. Also
    /// gives the tag, if one has come.
    fn take_prose<'a>(&mut self, tags: &[&'a str]) -> (String, Option<&'a str>) {
        let found = tags.iter().filter_map(|&tag| Some((self.pending.find(tag)?, tag))).min();
        let partial =
            tags.iter().map(|tag| start_of_partial(&self.pending, tag)).fold(self.pending.len(), usize::min);
        let end = found.map_or(partial, |(at, _)| at);
        (self.take(self.pending[..end].trim_end().len()), found.map(|(_, tag)| tag))
    }

    /// Drops whitespace, and gives `next` once something else has come.
    fn skip_whitespace(&mut self, next: State) -> Option<State> {
        self.take(self.pending.len() - self.pending.trim_start().len());
        (!self.pending.is_empty()).then_some(next)
    }

    /// Reads what it can of the pending text. Gives the next state, or `None` if it needs more text.
    fn advance(&mut self, calls: Option<&Calls>) -> Option<State> {
        match self.state {
            State::Start if self.opens_with(THINK)? => {
                self.take_through(THINK).map(|_| State::BeforeReasoning)
            }
            State::Start => Some(State::BeforeAnswer),
            State::BeforeReasoning => self.skip_whitespace(State::Reasoning),
            State::Reasoning => {
                let (text, _) = self.take_prose(&[END_THINK]);
                self.new.reasoning += &text;
                self.take_through(END_THINK).map(|_| State::AfterReasoning)
            }
            State::AfterReasoning => self.skip_whitespace(State::BeforeAnswer),
            State::BeforeAnswer => {
                for trigger in calls.map(|calls| triggers(&calls.format)).unwrap_or_default() {
                    if self.opens_with(trigger)? {
                        return self.take_through(trigger).map(|_| State::Opening);
                    }
                }
                Some(State::Content)
            }
            State::Content => self.read_content(calls.filter(|calls| calls.may_follow_text)),
            State::Stopped => None,
            State::Opening => self.take_through(calls?.after_trigger()).map(|_| State::Name),
            State::Name => self.read_name(calls?),
            State::Object => self.read_object(),
            State::Key => self.read_key(calls?.format.arguments),
            State::Value => self.read_value(calls?),
            State::AfterCall => self.take_through(calls?.format.between.as_ref()?).map(|_| State::Name),
        }
    }

    fn read_content(&mut self, calls: Option<&Calls>) -> Option<State> {
        let (text, trigger) = match calls {
            Some(calls) => self.take_prose(&triggers(&calls.format)),
            None => (std::mem::take(&mut self.pending), None),
        };
        if self.content.push(&text, &self.stops) {
            return Some(State::Stopped);
        }
        self.take_through(trigger?)?;
        self.content.end();
        Some(State::Opening)
    }

    fn add_arguments(&mut self, arguments: String) {
        if !arguments.is_empty() {
            self.new.push_call(Call { index: self.calls - 1, name: None, arguments });
        }
    }

    fn read_name(&mut self, calls: &Calls) -> Option<State> {
        self.name = self.take_through(&calls.format.after_name)?;
        self.new.push_call(Call {
            index: self.calls,
            name: Some(self.name.clone()),
            arguments: String::new(),
        });
        self.calls += 1;
        self.arguments = 0;
        if calls.format.arguments == ArgumentStyle::Json {
            return Some(State::Object);
        }
        self.add_arguments("{".into());
        Some(State::Key)
    }

    fn read_object(&mut self) -> Option<State> {
        let last = self.pending.bytes().position(|byte| {
            self.nesting.push(byte);
            self.nesting.is_outside()
        });
        let text = self.take(last.map_or(self.pending.len(), |last| last + 1));
        self.add_arguments(text);
        last.map(|_| State::AfterCall)
    }

    fn read_key(&mut self, style: ArgumentStyle) -> Option<State> {
        let is_tagged = style == ArgumentStyle::Tags;
        let has_more = if is_tagged { self.opens_with(OPEN_TAG)? } else { !self.opens_with(")")? };
        if !has_more {
            self.add_arguments("}".into());
            return Some(State::AfterCall);
        }
        let written = self.take_through(if is_tagged { END_OF_KEY } else { "=" })?;
        self.key = written.strip_prefix(if is_tagged { OPEN_TAG } else { ", " }).unwrap_or(&written).into();
        Some(State::Value)
    }

    fn read_value(&mut self, calls: &Calls) -> Option<State> {
        let is_tagged = calls.format.arguments == ArgumentStyle::Tags;
        let end = if is_tagged {
            self.pending.find(CLOSE_TAG)
        } else {
            self.pending.bytes().position(|byte| {
                self.nesting.push(byte);
                self.nesting.is_outside() && matches!(byte, b',' | b')')
            })
        };
        let certain = if is_tagged { start_of_partial(&self.pending, CLOSE_TAG) } else { self.pending.len() };
        let text = self.take(end.unwrap_or(certain));
        self.value += &text;
        end?;
        if is_tagged {
            self.take(CLOSE_TAG.len());
        }
        let spellings = calls.spellings.get(&self.name);
        let spelling =
            spellings.and_then(|all| all.get(&self.key).or(all.get(""))).cloned().unwrap_or_default();
        let value = spelling.to_json(&std::mem::take(&mut self.value));
        let separator = if self.arguments > 0 { ", " } else { "" };
        self.add_arguments(format!("{separator}{}: {value}", json!(self.key)));
        self.arguments += 1;
        Some(State::Key)
    }
}
