//! The tokens, the roles of the special ones and the chat template, as GGUF's metadata.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::container::Metadata;
use super::tokenizer::{Rules, Scheme, byte_token};
use crate::formats::export::Exporter;
use crate::formats::gguf::TokenKind;
use crate::formats::gguf::reserved::{self, ENDS_BY_NAME};
use crate::formats::gguf::words::PHI3;
use crate::tokenizer::files::SOURCE_CONFIG;
use crate::tokenizer::{ChatTemplate, Tokenizer, byte_symbol};

/// The keys for tokens that end a reply.
const ENDS: [&str; 3] = ["eos", "eot", "eom"];

/// A name and a kind for each of the model's ids.
struct Tokens {
    names: Vec<String>,
    kinds: Vec<TokenKind>,
}

pub(super) fn describe(
    model: &Exporter<'_>,
    architecture: &str,
    metadata: &mut Metadata,
    notes: &mut Vec<String>,
) -> Result<()> {
    let Some(tokenizer) = model.text.tokenizer.as_ref() else {
        metadata.put("tokenizer.ggml.model", "none");
        notes.push("the model has no tokenizer, so llama.cpp's library takes and gives only ids".into());
        return Ok(());
    };
    let rules = Rules::of(tokenizer, architecture)?;
    if rules.strips_as_phi3() {
        metadata.put("general.name", PHI3);
    }
    let scheme = rules.scheme(notes)?;
    let tokens = Tokens::of(tokenizer, &rules, &scheme, model.model.config().vocab)?;
    if let Some(name) = tokenizer.token_name(tokens.names.len() as u32) {
        notes.push(format!(
            "the model has no room for the added tokens from `{name}` on, so they are plain text in the file"
        ));
    }
    match &scheme {
        Scheme::ByteLevel { pre } => {
            let merges: Vec<_> =
                rules.model.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
            metadata.put("tokenizer.ggml.model", "gpt2");
            metadata.put("tokenizer.ggml.pre", *pre);
            metadata.put("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
        }
        Scheme::SentencePiece { space_prefix, scores } => {
            let score = |id: usize| scores.get(&(id as u32)).copied().unwrap_or(0.0);
            metadata.put("tokenizer.ggml.model", "llama");
            metadata.put("tokenizer.ggml.add_space_prefix", *space_prefix);
            metadata.put("tokenizer.ggml.scores", Vec::from_iter((0..tokens.names.len()).map(score)));
        }
        // The RWKV tokenizer takes the longest token that fits. Only it can do without an end token.
        Scheme::Characters => metadata.put("tokenizer.ggml.model", "rwkv"),
    }
    metadata.put("tokenizer.ggml.tokens", Vec::from_iter(tokens.names.iter().map(String::as_str)));
    metadata.put("tokenizer.ggml.token_type", Vec::from_iter(tokens.kinds.iter().map(|&kind| kind as i32)));

    let (template, named) = ChatTemplate::parts(model.text)?;
    let ends = tokens.ends(model, template.as_ref().and(tokens.named(&named, "eos_token")), &scheme)?;
    let (opening, closes) = frame(tokenizer, ends.first().copied())?;
    let source = model.text.companion_json(SOURCE_CONFIG)?;
    let declared = |role: &str| {
        let id = source[format!("{role}_token_id")].as_u64().filter(|&id| id < tokens.names.len() as u64);
        tokens.named(&named, &format!("{role}_token")).or(id.map(|id| id as u32))
    };
    let roles = [
        // Without a BOS token, llama.cpp would take an ordinary token for it.
        ("bos", opening.or(declared("bos")).or(ends.first().copied())),
        ("padding", declared("pad")),
        ("unknown", rules.model.unk_token.as_ref().and_then(|name| tokens.id(name))),
    ];
    for (role, id) in roles.into_iter().chain(ENDS.into_iter().zip(ends.into_iter().map(Some))) {
        if let Some(id) = id {
            metadata.put(&format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    metadata.put("tokenizer.ggml.add_bos_token", opening.is_some());
    metadata.put("tokenizer.ggml.add_eos_token", closes);
    if let Some(template) = template {
        metadata.put("tokenizer.chat_template", template.as_str());
    }
    Ok(())
}

/// The token that goes before a prompt, and whether `end` goes after it.
fn frame(tokenizer: &Tokenizer, end: Option<u32>) -> Result<(Option<u32>, bool)> {
    let before = tokenizer.bos_ids();
    let around = tokenizer.encode_prompt("")?;
    let after = around.strip_prefix(&before[..]).unwrap_or(&around);
    ensure!(
        before.len() <= 1 && (after.is_empty() || after == end.as_slice()),
        "it puts the ids {before:?} before a prompt and {after:?} after it, but llama.cpp adds at most one token \
         before, and the end token after"
    );
    Ok((before.first().copied(), !after.is_empty()))
}

/// The ordinary tokens that llama.cpp would match whole by their names, as it does Qwen's `</s>`. No text gives them
/// here, so they can be written as unused ones.
fn unreachable_tokens(tokenizer: &Tokenizer, rules: &Rules) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for name in reserved::names() {
        let Some(&id) = rules.model.vocab.get(name).filter(|&&id| !tokenizer.is_added(id)) else { continue };
        // After a line feed, the tokenizer puts no space before the name.
        let text = format!("\n{}", name.replace('▁', " "));
        ensure!(
            !tokenizer.encode(&text)?.contains(&id),
            "llama.cpp would take its ordinary token `{name}` for a special one, and so give other ids; to have mila \
             do the same, add it to `added_tokens` in the model's tokenizer.json"
        );
        ids.push(id);
    }
    Ok(ids)
}

impl Tokens {
    fn of(tokenizer: &Tokenizer, rules: &Rules, scheme: &Scheme, vocab: usize) -> Result<Self> {
        // Gemma 3's small models have no room for the token that stands for an image, which is left out.
        ensure!(
            (vocab..tokenizer.vocab()).all(|id| tokenizer.is_added(id as u32)),
            "it has {} ids, but the model only {vocab}; take both from the same model",
            tokenizer.vocab()
        );
        let mut special: HashMap<u32, TokenKind> = (rules.added_tokens.iter())
            .map(|token| (token.id, if token.special { TokenKind::Control } else { TokenKind::UserDefined }))
            .collect();
        if let Scheme::SentencePiece { .. } = scheme {
            // llama.cpp would show the `▁` of a token that it matches whole. Merges give these from spaces.
            let spell_spaces =
                rules.added_tokens.iter().filter(|token| !token.special && token.content.contains('▁'));
            for token in spell_spaces.filter(|token| rules.model.vocab.contains_key(&token.content)) {
                special.remove(&token.id);
            }
            let id = |name: &String| rules.model.vocab.get(name).copied();
            let unknown = rules.model.unk_token.as_ref().and_then(id).filter(|id| special.contains_key(id));
            special.extend(unknown.map(|id| (id, TokenKind::Unknown)));
            special.extend((0..=u8::MAX).filter_map(|byte| Some((id(&byte_token(byte))?, TokenKind::Byte))));
        }
        let unused = unreachable_tokens(tokenizer, rules)?;
        let token = |id: u32| match (tokenizer.token_name(id).filter(|_| !unused.contains(&id)), scheme) {
            (Some(name), Scheme::Characters) if !special.contains_key(&id) => {
                (escaped(&name), TokenKind::Normal)
            }
            (Some(name), _) => (name, special.get(&id).copied().unwrap_or(TokenKind::Normal)),
            // The RWKV tokenizer ignores token types, so unused tokens start with a byte that UTF-8 never has.
            (None, Scheme::Characters) => (format!("\\xff[PAD{id}]"), TokenKind::Unused),
            (None, _) => (format!("[PAD{id}]"), TokenKind::Unused),
        };
        let (names, kinds): (Vec<_>, _) = (0..vocab as u32).map(token).unzip();
        let mut seen = HashSet::new();
        for name in &names {
            ensure!(seen.insert(name), "llama.cpp needs distinct names, and two tokens are {name:?}");
            ensure!(!name.contains('\0'), "llama.cpp ends a name at a NUL, and a token is {name:?}");
        }
        Ok(Self { names, kinds })
    }

    fn id(&self, name: &str) -> Option<u32> {
        self.names.iter().position(|own| own == name).map(|id| id as u32)
    }

    /// The token that the tokenizer's settings give as `key`.
    fn named(&self, settings: &Map<String, Value>, key: &str) -> Option<u32> {
        self.id(settings.get(key)?.as_str()?)
    }

    /// The tokens that end a reply. A template's own comes first, as llama.cpp gives it the first as `eos_token`.
    fn ends(&self, model: &Exporter<'_>, of_turn: Option<u32>, scheme: &Scheme) -> Result<Vec<u32>> {
        let all = of_turn.iter().chain(&model.text.end_tokens).copied();
        let mut seen = HashSet::new();
        let mut ends: Vec<_> =
            all.filter(|&id| (id as usize) < self.names.len() && seen.insert(id)).collect();
        if ends.len() > ENDS.len() {
            let first = ends[0];
            ends.retain(|&id| id == first || !ENDS_BY_NAME.contains(&&*self.names[id as usize]));
        }
        ensure!(
            ends.len() <= ENDS.len(),
            "it has places for three end tokens, so llama.cpp would not stop at all of {ends:?}; keep three as \
             `eos_token_id` in the model's generation_config.json"
        );
        // Given none, llama.cpp would stop at an ordinary token. So it gets a byte that UTF-8 never has.
        let unused = match scheme {
            Scheme::ByteLevel { .. } if ends.is_empty() => byte_symbol(0xFF).to_string(),
            Scheme::SentencePiece { .. } if ends.is_empty() => byte_token(0xFF),
            _ => return Ok(ends),
        };
        let advice = "llama.cpp needs an end token; give one as `eos_token_id` in generation_config.json";
        Ok(vec![self.id(&unused).context(advice)?])
    }
}

/// A name as llama.cpp's RWKV tokenizer reads it.
fn escaped(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'\\' => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    name.bytes().map(escape).collect()
}
