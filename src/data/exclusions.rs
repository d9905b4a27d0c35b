//! Text files that are left out of a folder or glob: secret keys, and HTML, RTF or PDF documents.

use std::path::Path;

use anyhow::Result;

use super::input::extension;
use super::left_out::Reason;
use super::settings::Settings;

const KEY_EXTENSIONS: [&str; 10] =
    ["env", "jks", "key", "keystore", "ovpn", "p12", "pem", "pfx", "ppk", "tfvars"];
const KEY_NAMES: [&str; 13] = [
    ".envrc",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    "credentials",
    "credentials.json",
    "kubeconfig",
    "secrets.json",
    "secrets.toml",
    "secrets.yaml",
    "secrets.yml",
    "terraform.tfstate",
];
const KEY_NAME_STARTS: [&str; 6] = [".env.", "client_secret", "id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
/// What people add to the name of a file for a copy, or for another setting.
const VARIANTS: &str = "backup bak copy dev development local old orig prod production save staging test";
/// What comes before a private key in the formats of PEM and OpenSSH, OpenPGP, PuTTY and age.
const KEY_HEADERS: [&str; 4] =
    ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----", "PuTTY-User-Key-File-", "AGE-SECRET-KEY-"];
/// The key itself starts within this many bytes of its header.
const KEY_REACH: usize = 400;

const MARKUP_EXTENSIONS: [&str; 7] = ["htm", "html", "mht", "mhtml", "pdf", "rtf", "xhtml"];
const MARKUP_STARTS: [&str; 4] = ["%pdf-", "{\\rtf", "<!doctype html", "<html"];

/// Detects the files to leave out of one folder or glob.
pub(super) struct Exclusions {
    wants_markup: bool,
}

impl Exclusions {
    /// A glob such as `*.html` asks for markup. Only a key file's own path asks for that file.
    pub fn in_source(source: &Path) -> Self {
        Self { wants_markup: !source.exists() && MARKUP_EXTENSIONS.contains(&&*extension(source)) }
    }

    /// The reason to leave `file` out that its name gives, if any.
    pub fn by_name(&self, file: &Path) -> Option<Reason> {
        if has_key_name(file) || file.canonicalize().is_ok_and(|real| has_key_name(&real)) {
            return Some(Reason::Key);
        }
        (!self.wants_markup && MARKUP_EXTENSIONS.contains(&&*extension(file))).then_some(Reason::Markup)
    }

    /// The reason to leave the text file `file` out that its contents give, if any.
    pub fn by_content(&self, file: &Path, settings: &Settings) -> Result<Option<Reason>> {
        let mut reader = settings.open_text(file)?;
        let mut text = reader.next_block()?.unwrap_or_default().to_owned();
        let first = text.trim_start().as_bytes();
        let starts_with = |start: &&str| {
            first.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start.as_bytes()))
        };
        let is_markup = !self.wants_markup && MARKUP_STARTS.iter().any(starts_with);
        while !holds_private_key(&text) {
            // What turns out not to be text is reported when the file is read.
            let Ok(Some(block)) = reader.next_block() else { return Ok(is_markup.then_some(Reason::Markup)) };
            let kept = (text.len().saturating_sub(KEY_REACH)..).find(|&at| text.is_char_boundary(at));
            text.drain(..kept.unwrap_or(0));
            text += block;
        }
        Ok(Some(Reason::Key))
    }
}

/// Whether `file` is named as a key is, or as a copy or a variant of one, such as `prod.env.bak`.
pub(super) fn has_key_name(file: &Path) -> bool {
    let whole = file.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let mut name = whole.trim_end_matches('~');
    while let Some((rest, end)) = name.rsplit_once('.')
        && (VARIANTS.split(' ').any(|variant| variant == end) || end.parse::<u64>().is_ok())
    {
        name = rest;
    }
    KEY_EXTENSIONS.contains(&&*extension(Path::new(name)))
        || KEY_NAMES.contains(&name)
        || KEY_NAME_STARTS.iter().any(|start| name.starts_with(start))
        || (name == "env" && name != whole)
}

/// Whether `text` holds a key's header with a line of Base64 soon after it. Prose that only quotes a header passes.
fn holds_private_key(text: &str) -> bool {
    const SHORTEST_LINE: usize = 40;
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    KEY_HEADERS.iter().flat_map(|&header| text.match_indices(header)).any(|(at, _)| {
        let after = &text.as_bytes()[at..text.len().min(at + KEY_REACH)];
        after.split(|byte| !is_base64(byte)).any(|run| run.len() >= SHORTEST_LINE)
    })
}
