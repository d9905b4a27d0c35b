//! Constrained decoding: at each step, a sequence may draw only the tokens with which its text can still fit a grammar.
//!
//! llguidance compiles the grammar and finds those tokens. `lark.rs` writes grammars in its syntax, within the
//! bounds of `limits.rs`, and `schema.rs` prepares JSON Schemas for it.

pub(crate) mod lark;
pub(crate) mod limits;
pub(crate) mod schema;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::model::LanguageModel;
use crate::tokenizer::Tokenizer;

/// llguidance recurses along references and properties. This is room for as many as a schema may have.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// A rule that a generated text must fit, compiled for one model's tokenizer. Cloning is cheap.
///
/// A text that ends with [`Finish::Eos`](crate::Finish::Eos) fits it. One that a limit cuts short is only the start of
/// one that does. The model is not shown the rule, so the prompt should say what is wanted.
///
/// ```
/// use mila::{Constraint, LanguageModel, Sampling};
///
/// # let folder = "tests/fixtures/formats/version-1-moe";
/// let mut model = LanguageModel::open(folder, &mila::default_device()?)?;
/// let mut sampling = Sampling::default();
/// sampling.constraint = Some(Constraint::choices(&model, &["cat", "dog"])?);
/// assert!(["cat", "dog"].contains(&&*model.complete("the ", &sampling)?));
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Constraint(Arc<Compiled>);

struct Compiled {
    grammar: String,
    /// The parser before any token. Each sequence works on a copy.
    start: Matcher,
    tokenizer: Tokenizer,
}

impl Constraint {
    /// JSON that is valid under a JSON Schema. A keyword that can't be enforced is refused by name.
    pub fn json_schema(model: &LanguageModel, schema: &Value) -> Result<Self> {
        Self::of_rule(model, &lark::json(schema, lark::Purpose::Answer)?)
    }

    /// Any JSON object.
    pub fn json_object(model: &LanguageModel) -> Result<Self> {
        Self::json_schema(model, &json!({"type": "object"}))
    }

    /// Text that a regular expression matches whole. It has the `regex` crate's syntax, but `\d` is only ASCII.
    pub fn pattern(model: &LanguageModel, pattern: &str) -> Result<Self> {
        Self::of_rule(model, &lark::pattern(pattern)?)
    }

    /// Exactly one of `choices`.
    pub fn choices(model: &LanguageModel, choices: &[impl AsRef<str>]) -> Result<Self> {
        Self::of_rule(model, &lark::choices(choices)?)
    }

    fn of_rule(model: &LanguageModel, rule: &str) -> Result<Self> {
        let tokenizer = model.tokenizer().context(
            "the model has no tokenizer, so no text to constrain; put a tokenizer.json in its folder",
        )?;
        Self::compile(format!("start: {rule}"), tokenizer, tokenizer.grammars()?)
    }

    /// Compiles a grammar in llguidance's Lark syntax, with a `compiler` that `tokenizer` made.
    pub(crate) fn compile(grammar: String, tokenizer: &Tokenizer, compiler: &ParserFactory) -> Result<Self> {
        limits::check_size(grammar.len())?;
        let compile = || {
            let mut start =
                Matcher::new(Ok(compiler.create_parser(TopLevelGrammar::from_lark(grammar.clone()))?));
            // This finds a grammar that nothing fits, and warms the lexer for every copy.
            start.compute_mask_or_eos().context("no text that the model's tokens can write fits it")?;
            Ok(start)
        };
        let compiled = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            thread
                .spawn_scoped(scope, compile)?
                .join()
                .unwrap_or_else(|_| Err(anyhow!("its compiler panicked")))
        });
        let start = compiled.map_err(|error| anyhow!("it can't be enforced: {}", lark::explain(&error)))?;
        Ok(Self(Arc::new(Compiled { grammar, start, tokenizer: tokenizer.clone() })))
    }

    /// A parser before its first token, which shares nothing with another sequence's.
    pub(super) fn matcher(&self) -> Matcher {
        self.0.start.deep_clone()
    }

    /// The id that stands for the end of the text in a matcher's masks.
    pub(super) fn end_id(&self) -> u32 {
        self.0.tokenizer.vocab() as u32
    }

    /// Whether a sequence that ends at an end token may have exactly these tokens.
    #[cfg(all(test, feature = "serve"))]
    pub(crate) fn accepts(&self, ids: &[u32]) -> bool {
        let mut matcher = self.matcher();
        let mut follows = |id: u32| {
            matcher.compute_mask_or_eos().is_ok_and(|mask| mask.is_allowed(id))
                && (matcher.is_stopped() || matcher.consume_token(id).is_ok())
        };
        ids.iter().copied().chain([self.end_id()]).all(&mut follows)
    }

    pub(super) fn expect_model(&self, model: &LanguageModel) -> Result<()> {
        ensure!(
            model.tokenizer().is_some_and(|tokenizer| tokenizer.has_vocabulary_of(&self.0.tokenizer)),
            "the constraint was made for a model with another tokenizer; make one for this model"
        );
        Ok(())
    }
}

impl PartialEq for Constraint {
    fn eq(&self, other: &Self) -> bool {
        self.0.grammar == other.0.grammar && self.0.tokenizer.has_vocabulary_of(&other.0.tokenizer)
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Constraint").field(&self.0.grammar).finish()
    }
}
