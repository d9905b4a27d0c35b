//! From a file's tokens to the `tokenizer.json` that gives llama.cpp's ids, and the files that go beside it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::formats::families::shared::settings::Settings;
use crate::formats::gguf::reserved::ENDS_BY_NAME;
use crate::formats::gguf::words::{self, PHI3, PHI3_KEEPS_SPACE};
use crate::formats::gguf::{SAMPLING, TokenKind};
use crate::tokenizer::Tokenizer;
use crate::tokenizer::files::{CHAT_TEMPLATE, SOURCE_CONFIG, TOKENIZER_CONFIG, TextFiles};

/// The key of the source config that lists the end tokens that the file does not declare, and llama.cpp knows by name.
pub(crate) const ENDS_BY_NAME_KEY: &str = "end_token_ids_by_name";

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";

struct Vocabulary<'a> {
    metadata: &'a Value,
    /// Each token's name, less the unused ones that only pad the model's vocabulary.
    names: Vec<&'a str>,
    kinds: Vec<u64>,
    ids: HashMap<&'a str, usize>,
}

/// `config` is the model's, as transformers would have it.
pub(super) fn text_files(metadata: &Value, mut config: Value) -> Result<TextFiles> {
    let mut text = TextFiles::default();
    if !matches!(metadata[MODEL].as_str(), None | Some("none" | "no_vocab")) {
        let vocabulary = Vocabulary::of(metadata, config["vocab_size"].as_u64().unwrap_or(0) as usize)?;
        text.tokenizer = Some(vocabulary.tokenizer()?);
        let mut settings = Map::new();
        for (role, key) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("padding", "pad_token"), ("unknown", "unk_token")]
        {
            // transformers would match a named token whole, even an ordinary one.
            let special = vocabulary.role(role)?.filter(|&id| vocabulary.is_added(id));
            settings.extend(special.map(|id| (key.into(), vocabulary.names[id].into())));
        }
        text.set_companion(TOKENIZER_CONFIG, format!("{:#}\n", Value::from(settings)));
        config["bos_token_id"] = vocabulary.role("bos")?.into();
        for role in ["eos", "eot", "eom"] {
            text.add_end_tokens(vocabulary.role(role)?.map(|id| id as u32));
        }
        let named = ENDS_BY_NAME.into_iter().filter_map(|name| vocabulary.ids.get(name).copied());
        let named = named.filter(|&id| vocabulary.is_added(id)).map(|id| id as u32);
        let undeclared = Vec::from_iter(named.filter(|id| !text.end_tokens.contains(id)));
        config[ENDS_BY_NAME_KEY] = json!(undeclared);
        text.add_end_tokens(undeclared);
    }
    if let Some(template) = metadata["tokenizer.chat_template"].as_str() {
        text.set_companion(CHAT_TEMPLATE, template.into());
    }
    for (key, theirs) in SAMPLING {
        let value = metadata.get(format!("general.sampling.{key}")).filter(|value| value.is_number());
        text.generation.extend(value.map(|value| (theirs.into(), value.clone())));
    }
    if !text.generation.is_empty() {
        // transformers refuses sampling settings without this.
        let samples = text.generation.get("temperature").is_none_or(|temperature| temperature != 0.0);
        text.generation.insert("do_sample".into(), samples.into());
    }
    text.set_companion(SOURCE_CONFIG, format!("{config:#}\n"));
    Ok(text)
}

/// The items of the list `tokenizer.ggml.NAME`.
fn list<'a, T>(metadata: &'a Value, name: &str, item: impl Fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
    let key = format!("tokenizer.ggml.{name}");
    let items = metadata[&key].as_array().and_then(|items| items.iter().map(item).collect());
    items.with_context(|| format!("`{key}` is missing or damaged; convert the model again"))
}

impl<'a> Vocabulary<'a> {
    fn of(metadata: &'a Value, vocab: usize) -> Result<Self> {
        let mut names = list(metadata, "tokens", Value::as_str)?;
        let kinds = match metadata.get("tokenizer.ggml.token_type") {
            Some(_) => list(metadata, "token_type", Value::as_u64)?,
            None => vec![TokenKind::Normal as u64; names.len()],
        };
        ensure!(
            names.len() == kinds.len() && names.len() <= vocab,
            "it has {} tokens and {} types of tokens for a vocabulary of {vocab}, so it is damaged",
            names.len(),
            kinds.len()
        );
        names.truncate(
            kinds.iter().rposition(|&kind| kind != TokenKind::Unused as u64).map_or(0, |last| last + 1),
        );
        let mut ids = HashMap::new();
        for (id, &name) in names.iter().enumerate() {
            if let Some(first) = ids.insert(name, id) {
                bail!("its tokens {first} and {id} are the same, so it is damaged");
            }
        }
        Ok(Self { metadata, names, kinds, ids })
    }

    /// The token that has a role, such as `bos`. llama.cpp writes the largest u32 for none.
    fn role(&self, role: &str) -> Result<Option<usize>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let id = self.metadata[&key].as_u64().filter(|&id| id != u64::from(u32::MAX));
        ensure!(id < Some(self.kinds.len() as u64), "`{key}` is {}, which is no token", self.metadata[&key]);
        Ok(id.map(|id| id as usize).filter(|&id| id < self.names.len()))
    }

    fn flag(&self, name: &str, otherwise: bool) -> bool {
        self.metadata[format!("tokenizer.ggml.{name}")].as_bool().unwrap_or(otherwise)
    }

    fn is_special(&self, id: usize) -> bool {
        [TokenKind::Control, TokenKind::Unknown].iter().any(|&kind| kind as u64 == self.kinds[id])
            || (self.kinds[id] == TokenKind::UserDefined as u64 && ENDS_BY_NAME.contains(&self.names[id]))
    }

    /// Whether it is matched whole in any text.
    fn is_added(&self, id: usize) -> bool {
        !self.names[id].is_empty() && (self.is_special(id) || self.kinds[id] == TokenKind::UserDefined as u64)
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        let (mut file, adds_bos) = match self.metadata[MODEL].as_str().unwrap_or_default() {
            "gpt2" => self.byte_level()?,
            "llama" => (self.sentence_piece()?, true),
            "rwkv" => (self.characters()?, false),
            _ => return Err(self.refuse(MODEL, "mila reads gpt2 and llama")),
        };
        file["model"]["type"] = "BPE".into();
        if file["model"]["vocab"].is_null() {
            file["model"]["vocab"] = self.names.iter().copied().zip(0..).collect();
        }
        file["added_tokens"] = self.added_tokens();
        let around = |role: &str, otherwise: bool| {
            self.role(role).map(|id| id.filter(|_| self.flag(&format!("add_{role}_token"), otherwise)))
        };
        file["post_processor"] = self.frame(around("bos", adds_bos)?, around("eos", false)?);
        Tokenizer::from_json(&file.to_string()).context("its tokens and merges are damaged")
    }

    /// An error that gives the value of `key`, and then `reason`.
    fn refuse(&self, key: &str, reason: &str) -> anyhow::Error {
        let own = self.metadata.get(key).map(|value| (key.to_owned(), value.clone()));
        Settings::new(&Map::from_iter(own).into()).map_or_else(|error| error, |own| own.refuse(key, reason))
    }

    fn added_tokens(&self) -> Value {
        let name = self.metadata["general.name"].as_str().unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains(PHI3) || name.contains("phi3");
        let added = |id: usize| {
            let content = self.names[id];
            json!({
                "id": id, "content": content, "special": self.is_special(id), "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": is_phi3 && !PHI3_KEEPS_SPACE.contains(&content),
            })
        };
        (0..self.names.len()).filter(|&id| self.is_added(id)).map(added).collect()
    }

    /// The post-processor that puts these tokens around a prompt.
    fn frame(&self, before: Option<usize>, after: Option<usize>) -> Value {
        if before.is_none() && after.is_none() {
            return Value::Null;
        }
        let token = |id: usize| json!({ "SpecialToken": { "id": self.names[id], "type_id": 0 } });
        let framed = |name: &str| {
            let text = json!({ "Sequence": { "id": name, "type_id": 0 } });
            before.map(token).into_iter().chain([text]).chain(after.map(token))
        };
        let listed = |id: usize| {
            (self.names[id], json!({ "id": self.names[id], "ids": [id], "tokens": [self.names[id]] }))
        };
        json!({
            "type": "TemplateProcessing",
            "single": Value::from_iter(framed("A")),
            "pair": Value::from_iter(framed("A").chain(framed("B"))),
            "special_tokens": Value::from_iter(before.into_iter().chain(after).map(listed)),
        })
    }

    /// The rules, and whether they add BOS by default.
    fn byte_level(&self) -> Result<(Value, bool)> {
        let name = self.metadata[PRE].as_str().unwrap_or_default();
        let words = words::ALL.into_iter().find(|words| words.names.contains(&name)).ok_or_else(|| {
            let advice = "take a newer file of the model, or its folder in transformers' format";
            self.refuse(PRE, &format!("mila cuts text into words as {} do; {advice}", words::known()))
        })?;
        let mut steps = words.steps();
        let bytes = steps.len() - 1;
        steps[bytes]["trim_offsets"] = true.into();
        // A merge may start with a space of its own.
        let merges = list(self.metadata, "merges", |merge| {
            let merge = merge.as_str()?;
            let space = merge.char_indices().skip(1).find(|&(_, character)| character == ' ')?.0;
            Some([&merge[..space], &merge[space + 1..]])
        })?;
        let file = json!({
            "normalizer": words.is_nfc.then(|| json!({ "type": "NFC" })),
            "decoder": steps[bytes],
            "pre_tokenizer": if bytes == 0 { steps[0].clone() } else { json!({ "type": "Sequence", "pretokenizers": steps }) },
            "model": { "merges": merges, "ignore_merges": words.ignores_merges },
        });
        Ok((file, words.ignores_merges))
    }

    /// llama.cpp joins any two neighbours that spell a token, the best score first. So each way to cut a token into two
    /// others is a merge, in the order of the scores.
    fn sentence_piece(&self) -> Result<Value> {
        /// SentencePiece makes no token nearly this long, and each cut of one costs its length.
        const LONGEST: usize = 256;
        let scores = list(self.metadata, "scores", Value::as_f64)?;
        ensure!(
            scores.len() == self.kinds.len(),
            "it has {} scores for {} tokens, so it is damaged",
            scores.len(),
            self.kinds.len()
        );
        let mut order = Vec::from_iter((0..self.names.len()).filter(|&id| self.names[id].len() <= LONGEST));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let cuts = |id: usize| {
            let name = self.names[id];
            // Of equal scores, llama.cpp takes the leftmost pair, which in a run of spaces is the longest.
            let cuts = name.char_indices().skip(1).map(|(at, _)| at).collect::<Vec<_>>().into_iter().rev();
            cuts.map(move |at| [&name[..at], &name[at..]])
        };
        let is_merge = |parts: &[&str; 2]| parts.iter().all(|part| self.ids.contains_key(part));
        let mut merges = Vec::new();
        for same in order.chunk_by(|&a, &b| scores[a] == scores[b]) {
            let start = merges.len();
            merges.extend(same.iter().flat_map(|&id| cuts(id)).filter(is_merge));
            merges[start..].sort_by_key(|[left, _]| std::cmp::Reverse(left.len()));
        }

        let has_prefix = self.flag("add_space_prefix", true);
        let replace =
            |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let prepend = has_prefix.then(|| json!({ "type": "Prepend", "prepend": "▁" }));
        let strip = has_prefix.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        let decoders = [replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        let unknown = self.kinds.iter().position(|&kind| kind == TokenKind::Unknown as u64);
        Ok(json!({
            "normalizer": { "type": "Sequence", "normalizers": Value::from_iter(prepend.into_iter().chain([replace(" ", "▁")])) },
            "decoder": { "type": "Sequence", "decoders": Value::from_iter(decoders.into_iter().chain(strip)) },
            "model": {
                "merges": merges, "byte_fallback": true, "fuse_unk": true,
                "unk_token": self.role("unknown")?.or(unknown).map(|id| self.names[id]),
            },
        }))
    }

    /// What mila writes for a tokenizer with one token for each character of ASCII.
    fn characters(&self) -> Result<Value> {
        let character = |name: &str| match name.strip_prefix("\\x") {
            Some(digits) => u8::from_str_radix(digits, 16)
                .ok()
                .filter(u8::is_ascii)
                .map(|byte| char::from(byte).to_string()),
            None => (name.len() == 1).then(|| name.into()),
        };
        let mut vocab = Map::new();
        for (id, &name) in self.names.iter().enumerate() {
            let name = if self.is_added(id) { Some(name.into()) } else { character(name) };
            vocab.insert(name.ok_or_else(|| self.refuse(MODEL, "mila reads gpt2 and llama"))?, id.into());
        }
        Ok(
            json!({ "decoder": { "type": "Fuse" }, "model": { "vocab": vocab, "merges": [], "unk_token": "<unk>" } }),
        )
    }
}
