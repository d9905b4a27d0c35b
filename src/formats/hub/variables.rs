//! The environment variables of `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

/// A variable that names a folder or a file, which may start with `~`.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())
}

pub(super) fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE")
}

pub(super) fn seconds(name: &str) -> Option<Duration> {
    let seconds: u32 = variable(name)?.parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

pub(super) fn withholds_token() -> bool {
    is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

/// The token to send.
pub(super) fn token() -> Option<String> {
    if withholds_token() {
        return None;
    }
    let clean = |token: String| {
        Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
    };
    let stored = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        clean(std::fs::read_to_string(file).ok()?)
    };
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).and_then(clean).or_else(stored)
}
