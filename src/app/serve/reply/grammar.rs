//! The grammar of a reply.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use llguidance::ParserFactory;

use super::arguments::{self, Rules};
use super::{Calls, END_THINK, Layout, Reasoning, THINK, opening_tag, triggers};
use crate::app::serve::error::ApiError;
use crate::app::serve::format::Format;
use crate::app::serve::tools::{Tool, Tools};
use crate::infer::Constraint;
use crate::infer::constraint::lark::{ANY_TEXT, literal};
use crate::tokenizer::{ArgumentStyle, CallFormat, Tokenizer};

/// The whitespace that may stand around reasoning.
const GAP: &str = r"/[ \n]{1,4}/";

/// Compiles the grammars of one model's replies.
pub(in crate::app::serve) struct Grammars {
    tokenizer: Tokenizer,
    /// It is `None` if the template shows calls in an unknown way.
    format: Option<CallFormat>,
    /// The first constrained request builds it.
    compiler: OnceLock<Result<ParserFactory>>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer, format: Option<CallFormat>) -> Self {
        Self { tokenizer: tokenizer.clone(), format, compiler: OnceLock::new() }
    }

    fn compile(&self, grammar: String) -> Result<Constraint> {
        let compiler = self.compiler.get_or_init(|| {
            let mut markers = vec![THINK, END_THINK];
            if let Some(CallFormat { open, after_name, between, close, .. }) = &self.format {
                markers.extend([open, after_name, close].into_iter().chain(between).map(String::as_str));
            }
            self.tokenizer.grammar_compiler(&markers)
        });
        Constraint::compile(
            grammar,
            &self.tokenizer,
            compiler.as_ref().map_err(|error| anyhow!("{error:#}"))?,
        )
    }

    /// The constraint of a text that is only `format`, after any reasoning.
    pub fn of_format(&self, format: &Format, reasoning: Reasoning) -> Result<Constraint, ApiError> {
        let grammar = format!("{}answer: {}", start(reasoning), format.rule);
        self.compile(grammar).map_err(|error| ApiError::unenforceable(format.key, &error))
    }

    /// The constraint of any text that opens no call. A model that sees earlier calls tends to repeat them.
    fn without_calls(&self, triggers: &[&str], reasoning: Reasoning) -> Result<Constraint> {
        let mut text = ANY_TEXT.to_owned();
        for tag in triggers {
            text += &format!(" & ~({ANY_TEXT} {} {ANY_TEXT})", literal(tag));
            if self.tokenizer.single_id(tag).is_none() {
                // Stopped only at the tag's last token, a model would write a misspelt call.
                text += &format!(r" & ~(/\s*/ {} {ANY_TEXT})", literal(&tag[..1]));
            }
        }
        self.compile(format!("{}answer: TEXT\nTEXT: {text}", start(reasoning)))
    }

    /// `tool` with as much of its schema as can be enforced. Unless it `may_relax`, that must be all of it.
    fn enforceable(&self, tool: &Tool, style: ArgumentStyle, may_relax: bool) -> Result<Tool, ApiError> {
        let compile = |tool: &Tool| {
            let mut rules = Rules::default();
            let (rule, _) = rules.add(tool, style)?;
            self.compile(format!("start: \"(\" {rule} \")\"\n{}", rules.text))
        };
        let Err(error) = compile(tool) else { return Ok(tool.clone()) };
        if !may_relax {
            return Err(ApiError::unenforceable(
                &format!("tools[{}].function.parameters", tool.index),
                &error,
            ));
        }
        let mut relaxed = Tool { is_lenient: true, ..tool.clone() };
        if compile(&relaxed).is_err() {
            relaxed.parameters = arguments::outline(&tool.parameters);
        }
        Ok(relaxed)
    }

    /// The constraint of a chat's reply, if it needs one, and how to read such a reply.
    pub fn of_reply(
        &self,
        reasoning: Reasoning,
        format: Option<&Format>,
        tools: Option<&Tools>,
    ) -> Result<(Option<Constraint>, Layout), ApiError> {
        let of_format = format.map(|format| self.of_format(format, reasoning)).transpose()?;
        // A model that was tuned to reason does so under any template, unless a format leaves it no room to.
        let may_reason = reasoning != Reasoning::Unexpected || format.is_none();
        let mut layout = Layout { reasoning: may_reason.then_some(reasoning), calls: None };
        let Some(tools) = tools else { return Ok((of_format, layout)) };
        if tools.callable.is_empty() {
            let tagged = self.format.as_ref().filter(|own| opening_tag(own).is_some() && format.is_none());
            let plain = tagged.map(|own| self.without_calls(&triggers(own), reasoning)).transpose();
            return Ok((plain.map_err(ApiError::internal)?.or(of_format), layout));
        }
        let call_format = self.format.as_ref().ok_or_else(|| {
            let message = "the model's chat template writes tool calls in a way that mila can't read; leave `tools` out";
            ApiError::bad_request("unsupported_parameter", message).at("tools")
        })?;
        let compile = |callable: &[Tool]| -> Result<_> {
            let (grammar, calls) = with_calls(reasoning, format, tools, callable, call_format)?;
            Ok((self.compile(grammar)?, calls))
        };
        // Only if they fail together is each tool compiled alone, to find those at fault.
        let (constraint, calls) = compile(&tools.callable).or_else(|_| {
            let relax = |tool: &Tool| {
                self.enforceable(tool, call_format.arguments, !tools.is_required && !tool.is_strict)
            };
            let callable = tools.callable.iter().map(relax).collect::<Result<Vec<_>, _>>()?;
            compile(&callable).map_err(|error| ApiError::unenforceable("tools", &error))
        })?;
        layout.calls = Some(calls);
        Ok((Some(constraint), layout))
    }
}

/// The rules that put any reasoning before the rule `answer`.
fn start(reasoning: Reasoning) -> String {
    let thought = format!("{ANY_TEXT} {}", literal(END_THINK));
    match reasoning {
        Reasoning::Open => format!("start: think {GAP}? answer\nthink[lazy]: {thought}\n"),
        Reasoning::Possible => {
            format!("start: (think {GAP}?)? answer\nthink[lazy]: {} {thought}\n", literal(THINK))
        }
        Reasoning::Unexpected => "start: answer\n".into(),
    }
}

/// The rules of an answer that is any text, and is held to the rule `calls` once it has the `trigger`.
fn free_text(reasoning: Reasoning, calls: &Calls, trigger: &str) -> String {
    let think =
        if reasoning == Reasoning::Open { String::new() } else { format!(r"/\s*/ {}", literal(THINK)) };
    let before = if calls.may_follow_text { ANY_TEXT } else { r"/\s*/" };
    let optional = if reasoning == Reasoning::Open { "" } else { "?" };
    // A trigger within reasoning starts no call.
    let rules = [
        format!("start: think{optional} (TEXT? | head calls)"),
        format!("think[lazy]: {think} {ANY_TEXT} {}", literal(END_THINK)),
        format!(r"THINKING: /\s*/ {} {ANY_TEXT}", literal(THINK)),
        "TEXT: /(?s:.+)/ & ~THINKING".into(),
        format!("HEAD: ({before} {trigger}) & ~THINKING"),
        "head[lazy]: HEAD\n".into(),
    ];
    rules.join("\n")
}

/// The grammar of a reply that may call `callable`, and how to read its calls.
fn with_calls(
    reasoning: Reasoning,
    format: Option<&Format>,
    tools: &Tools,
    callable: &[Tool],
    call_format: &CallFormat,
) -> Result<(String, Calls)> {
    let is_free = !tools.is_required && format.is_none();
    let may_follow_text = is_free && opening_tag(call_format).is_some();
    let mut calls = Calls { format: call_format.clone(), may_follow_text, spellings: HashMap::new() };
    let trigger = format!("({})", Vec::from_iter(triggers(call_format).into_iter().map(literal)).join(" | "));
    let mut grammar = if is_free {
        free_text(reasoning, &calls, &trigger)
    } else if let Some(format) = format.filter(|_| !tools.is_required) {
        format!("{}answer: {trigger} calls | formatted\nformatted: {}\n", start(reasoning), format.rule)
    } else {
        format!("{}answer: {trigger} calls\n", start(reasoning))
    };

    let mut rules = Rules::default();
    let mut each = Vec::new();
    for tool in callable {
        let (arguments, spellings) = rules.add(tool, call_format.arguments)?;
        each.push(format!("{} {arguments}", literal(&format!("{}{}", tool.name, call_format.after_name))));
        calls.spellings.insert(tool.name.clone(), spellings);
    }
    let more = match call_format.between.as_ref().filter(|_| tools.is_parallel) {
        Some(between) => format!("({} call)*", literal(between)),
        None => String::new(),
    };
    grammar +=
        &format!("calls: {} call {more} {}\n", literal(calls.after_trigger()), literal(&call_format.close));
    grammar += &format!("call: {}\n{}", each.join(" | "), rules.text);
    Ok((grammar, calls))
}
