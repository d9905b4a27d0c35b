//! The tokenizer: a standard `tokenizer.json`, with faster routes that give the same ids.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context, Result};
use llguidance::ParserFactory;
use sha2::{Digest, Sha256};
use tokenizers::AddedToken;

use super::direct::Direct;
use super::spelling::named_bytes;
use super::{END_OF_TEXT, cuts};
use crate::io::files;

/// The usual names of the EOS token. End-of-document tokens come first, as chat models also have an end-of-turn
/// token.
const END_TOKENS: [&str; 6] = [END_OF_TEXT, "<|end_of_text|>", "<eos>", "</s>", "<|im_end|>", "<|eot_id|>"];

/// `tokenizers` holds over a hundred bytes for each byte that it encodes, so it gets a megabyte at a time.
const PIECES_PER_BATCH: usize = 256;

/// Turns text into token ids and back. Cloning is cheap.
///
/// ```
/// # let folder = "tests/fixtures/formats/version-1-moe";
/// let tokenizer = mila::Tokenizer::load(folder)?;
/// let ids = tokenizer.encode("the cat")?;
/// assert_eq!(tokenizer.decode(&ids), "the cat");
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(Arc<Inner>);

struct Inner {
    standard: tokenizers::Tokenizer,
    route: Route,
    /// The bytes of every token, once any have been asked for.
    bytes: OnceLock<HashMap<u32, Vec<u8>>>,
    /// What compiles grammars, once one has been asked for.
    grammars: OnceLock<ParserFactory>,
    vocab: usize,
}

/// A tokenizer that this does not keep alive.
pub(super) struct WeakTokenizer(Weak<Inner>);

impl WeakTokenizer {
    pub fn upgrade(&self) -> Option<Tokenizer> {
        self.0.upgrade().map(Tokenizer)
    }
}

/// The fastest way to the ids that `standard` gives for a whole text.
pub(super) enum Route {
    /// A look-up table of characters or bytes.
    Direct(Direct),
    /// `tokenizers`, on pieces that are cut between words and can be encoded in parallel.
    Pieces,
    /// `tokenizers`, on the whole text, as a cut could change the ids.
    Whole,
}

impl Tokenizer {
    /// Loads a `tokenizer.json`, or the one in a folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
        Self::from_json(&files::read_text(&file)?)
            .with_context(|| format!("{} is not a tokenizer.json in Hugging Face's format", file.display()))
    }

    pub(crate) fn from_json(json: &str) -> Result<Self> {
        Self::new(files::parse_guarded(|| json.parse().map_err(anyhow::Error::from_boxed))?)
    }

    pub(super) fn new(mut standard: tokenizers::Tokenizer) -> Result<Self> {
        standard.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let ids = standard.get_vocab(true);
        let vocab = *ids.values().max().context("it has no tokens")? as usize + 1;
        let route = match Direct::recognise(&standard, &ids) {
            Some(table) => Route::Direct(table),
            None if cuts::keep_ids(&standard) => Route::Pieces,
            None => Route::Whole,
        };
        Ok(Self(Arc::new(Inner {
            standard,
            route,
            bytes: OnceLock::new(),
            grammars: OnceLock::new(),
            vocab,
        })))
    }

    /// Adds those of `tokens` that are not added tokens yet, as long as the ids stay below `vocab`.
    pub(super) fn with_tokens(
        self,
        tokens: impl IntoIterator<Item = AddedToken>,
        vocab: usize,
    ) -> Result<Self> {
        let known = self.0.standard.get_added_vocabulary().get_vocab();
        let mut seen = HashSet::new();
        let mut new = Vec::new();
        let mut ids = self.vocab();
        for token in tokens {
            if known.contains_key(&token.content) || !seen.insert(token.content.clone()) {
                continue;
            }
            let has_id = self.0.standard.token_to_id(&token.content).is_some();
            if has_id || ids < vocab {
                ids += usize::from(!has_id);
                new.push(token);
            }
        }
        if new.is_empty() {
            return Ok(self);
        }
        let mut standard = self.0.standard.clone();
        standard.add_tokens(new).map_err(anyhow::Error::from_boxed)?;
        Self::new(standard)
    }

    /// Adds `<|endoftext|>` as one more id, unless there is an end token already.
    pub(crate) fn with_end_token(self) -> Result<Self> {
        let missing = self.end_token().is_none().then(|| AddedToken::from(END_OF_TEXT, true));
        self.with_tokens(missing, usize::MAX)
    }

    /// Writes the file `path`, a `tokenizer.json` that Hugging Face's libraries load with the same ids.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        files::write_atomically(path.as_ref(), |out| Ok(serde_json::to_writer(out, &self.0.standard)?))
    }

    /// The number of ids that a model must cover: the largest plus one.
    pub fn vocab(&self) -> usize {
        self.0.vocab
    }

    /// The ids of `text`, with no special token added, and neither truncated nor padded.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.0.route {
            Route::Direct(table) => table.encode(text),
            Route::Pieces if text.len() > cuts::PIECE_BYTES => self.encode_pieces(text, cuts::PIECE_BYTES),
            Route::Pieces | Route::Whole => self.encode_whole(text, false),
        }
    }

    /// The ids of `text` with the special tokens that the model expects around it, such as BOS. A text that starts
    /// with BOS gets no second one.
    pub(crate) fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode_framed(text)?;
        let bos = self.bos_ids();
        if ids.starts_with(&bos.repeat(2)) {
            ids.drain(..bos.len());
        }
        Ok(ids)
    }

    fn encode_framed(&self, text: &str) -> Result<Vec<u32>> {
        match self.0.standard.get_post_processor() {
            Some(_) => self.encode_whole(text, true),
            None => self.encode(text),
        }
    }

    /// The BOS tokens, if any: the ids that [`encode_prompt`](Self::encode_prompt) puts before a text.
    pub(crate) fn bos_ids(&self) -> Vec<u32> {
        let ids = self.encode_framed("a").unwrap_or_default();
        let first =
            self.encode("a").ok().and_then(|plain| ids.iter().position(|id| Some(id) == plain.first()));
        ids[..first.unwrap_or(0)].to_vec()
    }

    /// The id of `text`, if that is one token.
    pub(crate) fn single_id(&self, text: &str) -> Option<u32> {
        let added = self.0.standard.get_added_vocabulary().get_vocab().get(text).copied();
        added.or_else(|| Some(<[u32; 1]>::try_from(self.encode(text).ok()?).ok()?[0]))
    }

    /// Whether `id` is matched whole in a text, as special tokens are.
    pub(crate) fn is_added(&self, id: u32) -> bool {
        self.0.standard.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// What [`save`](Self::save) writes.
    pub(crate) fn to_json(&self) -> Result<serde_json::Value> {
        Ok(serde_json::to_value(&self.0.standard)?)
    }

    /// The SHA-256 of what [`save`](Self::save) writes.
    pub(crate) fn digest(&self) -> Result<String> {
        Ok(format!("{:x}", Sha256::digest(serde_json::to_vec(&self.0.standard)?)))
    }

    pub(super) fn route(&self) -> &Route {
        &self.0.route
    }

    pub(super) fn encode_whole(&self, text: &str, post_process: bool) -> Result<Vec<u32>> {
        let encoding = self.0.standard.encode_fast(text, post_process).map_err(anyhow::Error::from_boxed)?;
        Ok(encoding.get_ids().to_vec())
    }

    pub(super) fn encode_pieces(&self, text: &str, piece_bytes: usize) -> Result<Vec<u32>> {
        let pieces: Vec<&str> = cuts::pieces(text, piece_bytes).collect();
        let mut ids = Vec::new();
        for batch in pieces.chunks(PIECES_PER_BATCH) {
            let encodings = self
                .0
                .standard
                .encode_batch_fast(batch.to_vec(), false)
                .map_err(anyhow::Error::from_boxed)?;
            ids.extend(encodings.iter().flat_map(|encoding| encoding.get_ids()));
        }
        Ok(ids)
    }

    /// The text of `ids`, as `tokenizers` decodes it. Special tokens give their text, ids that the tokenizer lacks give
    /// nothing, and bytes that can't be UTF-8 give U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        // Some of its decoders panic where there is no text to strip.
        files::parse_guarded(|| self.0.standard.decode(ids, false).map_err(anyhow::Error::from_boxed))
            .unwrap_or_default()
    }

    /// The token that ends a document, if there is one: `<|endoftext|>` or another of the usual names.
    pub fn end_token(&self) -> Option<u32> {
        // Only added tokens count: a vocabulary that has seen HTML may hold `</s>` as plain text.
        let added = self.0.standard.get_added_vocabulary().get_vocab();
        END_TOKENS.iter().find_map(|&name| added.get(name).copied())
    }

    /// The name of a token in the vocabulary, such as `Ġthe`.
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.0.standard.id_to_token(id)
    }

    /// A token's [`token_bytes`](Self::token_bytes), from a table that the first call builds.
    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        let ids = || self.0.standard.get_vocab(true).into_values();
        let table = self.0.bytes.get_or_init(|| ids().map(|id| (id, self.token_bytes(id))).collect());
        table.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Its [`grammar_compiler`](Self::grammar_compiler) for text with no special token, which the first call builds.
    pub(crate) fn grammars(&self) -> Result<&ParserFactory> {
        if let Some(compiler) = self.0.grammars.get() {
            return Ok(compiler);
        }
        let compiler = self.grammar_compiler(&[])?;
        Ok(self.0.grammars.get_or_init(|| compiler))
    }

    pub(super) fn downgrade(&self) -> WeakTokenizer {
        WeakTokenizer(Arc::downgrade(&self.0))
    }

    /// Whether every id means the same in `other`.
    pub(crate) fn has_vocabulary_of(&self, other: &Self) -> bool {
        let is_same = |id| self.bytes(id) == other.bytes(id);
        Arc::ptr_eq(&self.0, &other.0)
            || (self.vocab() == other.vocab() && (0..self.vocab() as u32).all(is_same))
    }

    /// For each id, the bytes of text that it stands for. A special token stands for none.
    pub(crate) fn text_sizes(&self) -> Vec<usize> {
        let special = self.special_ids();
        (0..self.vocab() as u32)
            .map(|id| if special.contains(&id) { 0 } else { self.bytes(id).len() })
            .collect()
    }

    /// The first of `ids` that means something else in `other`, with its text here and there.
    pub(crate) fn first_difference(&self, other: &Self, mut ids: Range<u32>) -> Option<(u32, [String; 2])> {
        // Models of one family often name their reserved tokens differently, or have more of them.
        let is_reserved = |own: &Self, id| own.is_added(id) || id as usize >= own.vocab();
        let id = ids.find(|&id| {
            self.bytes(id) != other.bytes(id) && !(is_reserved(self, id) && is_reserved(other, id))
        })?;
        Some((id, [self, other].map(|own| String::from_utf8_lossy(own.bytes(id)).into())))
    }

    /// The bytes that a token stands for in the middle of a text.
    pub(super) fn token_bytes(&self, id: u32) -> Vec<u8> {
        let alone = self.decode(&[id]);
        if alone.contains(char::REPLACEMENT_CHARACTER)
            && let Some(bytes) = self.token_name(id).as_deref().and_then(named_bytes)
        {
            return bytes;
        }
        // The first token of a text may lose its space.
        self.decode(&[id, id]).strip_prefix(&alone).unwrap_or(&alone).into()
    }

    pub(super) fn standard(&self) -> &tokenizers::Tokenizer {
        &self.0.standard
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab", &self.vocab()).finish_non_exhaustive()
    }
}
