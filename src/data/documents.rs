//! Reading sources into documents, and joining documents into one stream.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Source, Tokens, download, find, id_file};
use crate::files::{self, NotText};
use crate::text::Tokenizer;

/// A file, or the part of one that falls on one side of the validation split.
pub(super) struct Document {
    pub(super) path: PathBuf,
    contents: Contents,
}

enum Contents {
    Text(String),
    Ids(Tokens),
}

impl Document {
    fn read(path: PathBuf) -> Result<Self> {
        let contents = if id_file::has_extension(&path) {
            Contents::Ids(id_file::read(&path)?)
        } else {
            Contents::Text(files::read_text(&path)?)
        };
        Ok(Self { path, contents })
    }

    pub(super) fn text(&self) -> Option<&str> {
        match &self.contents {
            Contents::Text(text) => Some(text),
            Contents::Ids(_) => None,
        }
    }

    /// The number of characters or ids.
    pub(super) fn len(&self) -> usize {
        match &self.contents {
            Contents::Text(text) => text.chars().count(),
            Contents::Ids(ids) => ids.len(),
        }
    }

    /// Keeps the first `count` characters or ids, and gives the rest.
    pub(super) fn split_off(&mut self, count: usize) -> Self {
        let contents = match &mut self.contents {
            Contents::Text(text) => {
                let at = text.char_indices().nth(count).map_or(text.len(), |(at, _)| at);
                Contents::Text(text.split_off(at))
            }
            Contents::Ids(ids) => {
                let rest = ids.slice(count..ids.len());
                *ids = ids.slice(0..count);
                Contents::Ids(rest)
            }
        };
        Self { path: self.path.clone(), contents }
    }
}

/// The documents of `sources`, in order. Each source gives at least one, and none is empty.
pub(super) fn read(sources: &[Source], note: &mut dyn FnMut(&str)) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    for source in sources {
        source.check()?;
        let path = match source {
            Source::Path(path) => path.clone(),
            Source::Url { url, sha256 } => {
                download::fetch(url, sha256, &mila_core::backend::cache_folder()?.join("data"), note)?
            }
        };
        if path.exists() && !path.is_dir() {
            let document = Document::read(path)?;
            ensure!(
                document.text() != Some(""),
                "{} is empty; give a file with text",
                document.path.display()
            );
            documents.push(document);
        } else {
            documents.extend(read_many(&path, note)?);
        }
    }
    Ok(documents)
}

/// Reads a folder or glob, where files that are not text are to be expected.
fn read_many(path: &Path, note: &mut dyn FnMut(&str)) -> Result<Vec<Document>> {
    const NAMED: usize = 3;
    let (mut documents, mut skipped) = (Vec::new(), 0);
    for file in find::files(path)? {
        match Document::read(file) {
            Ok(document) if document.text() == Some("") => {}
            Ok(document) => documents.push(document),
            Err(error) if error.is::<NotText>() => {
                skipped += 1;
                if skipped <= NAMED {
                    note(&format!("skipped a file: {error:#}"));
                }
            }
            Err(error) => return Err(error),
        }
    }
    if skipped > NAMED {
        note(&format!("skipped {skipped} files in all that are not text in {}", path.display()));
    }
    ensure!(
        !documents.is_empty(),
        "found no text in {}; data must be UTF-8 text, or token ids in .bin files",
        path.display()
    );
    Ok(documents)
}

/// One stream of all the documents, with the end token, if there is one, between neighbouring texts.
pub(super) fn join(documents: Vec<Document>, tokenizer: Option<&Tokenizer>) -> Result<Tokens> {
    let mut parts = Vec::with_capacity(documents.len());
    let mut separator = None;
    for Document { path, contents } in documents {
        match (contents, tokenizer) {
            (Contents::Ids(ids), _) => {
                parts.push(ids);
                separator = None;
            }
            (Contents::Text(text), Some(tokenizer)) => {
                let ids =
                    tokenizer.encode(&text).with_context(|| format!("cannot encode {}", path.display()))?;
                parts.extend(separator.map(|end| Tokens::from(vec![end])));
                parts.push(ids.into());
                separator = tokenizer.end_token();
            }
            (Contents::Text(_), None) => bail!(
                "{} is text, but the model has no tokenizer; give token ids in a .bin file, or put a \
                 tokenizer.json in the model's folder",
                path.display()
            ),
        }
    }
    Ok(Tokens::concat(&parts))
}

impl Tokens {
    /// Reads `sources` as one stream. Text needs a tokenizer, and `.bin` files do not.
    ///
    /// Between text files goes the tokenizer's end token, if it has one. In folders and globs, files
    /// that are not text are passed over.
    pub fn read(sources: &[Source], tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Self::read_with_notes(sources, tokenizer, &mut |_| {})
    }

    /// As [`Tokens::read`], telling `note` of downloads and skipped files.
    pub(crate) fn read_with_notes(
        sources: &[Source],
        tokenizer: Option<&Tokenizer>,
        note: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        join(read(sources, note)?, tokenizer)
    }
}
