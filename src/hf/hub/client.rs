//! The hub's download protocol: `HEAD` and `GET` on `ENDPOINT/OWNER/NAME/resolve/REVISION/FILE`.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ureq::http::{Response, Uri};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{home, path_variable};
use super::variable;
use crate::http;

/// Whether `text` is a SHA-1 or a SHA-256. These become file names, so nothing else is accepted.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A file on the hub.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: u64,
    url: String,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    name: String,
    token: Option<String>,
}

fn header<'a>(response: &'a Response<Body>, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok())
}

impl Client {
    pub fn new(name: &str) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT")
            .unwrap_or("https://huggingface.co".into())
            .trim_end_matches('/')
            .to_owned();
        let stored = || {
            std::fs::read_to_string(path_variable("HF_TOKEN_PATH").or(home().map(|home| home.join("token")))?)
                .ok()
        };
        let token = variable("HF_TOKEN").or_else(stored).map(|token| token.trim().to_owned());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = seconds.map_or(http::PATIENCE, |seconds| Duration::from_secs(seconds.max(1).into()));
        let agent = http::agent(&endpoint, patience).context("HF_ENDPOINT is not a URL")?;
        Ok(Self { agent, endpoint, name: name.into(), token: token.filter(|token| !token.is_empty()) })
    }

    /// The token goes to the endpoint alone: `ureq` drops it when it follows a redirect.
    fn call(&self, mut request: RequestBuilder<WithoutBody>, redirects: u32) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.header("accept-encoding", "identity").config().http_status_as_error(false);
        let response = request.max_redirects(redirects).build().call().with_context(|| {
            format!("can't reach {}; check the network, or copy the model's folder here", self.endpoint)
        })?;
        match response.status().as_u16() {
            200..=399 | 404 => Ok(response),
            status @ (401 | 403) => bail!(
                "it refuses `{}` ({status}); check the name, and if the model is gated or private, accept its \
                 terms and set HF_TOKEN",
                self.name
            ),
            _ => bail!("it answers {}; try again later", response.status()),
        }
    }

    /// `None` if there is no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<Remote>> {
        const MOST_REDIRECTS: usize = 10;
        let mut url =
            format!("{}/{}/resolve/{}/{file}", self.endpoint, self.name, revision.replace('/', "%2F"));
        for _ in 0..MOST_REDIRECTS {
            let response = self.call(self.agent.head(&url), 0)?;
            if response.status() == 404 {
                return Ok(None);
            }
            // A redirect within the hub is followed. One to a file server itself tells all about the file.
            let moved = header(&response, &["location"]).filter(|_| response.status().is_redirection());
            if let Some(path) = moved.filter(|to| to.starts_with('/') && !to.starts_with("//")) {
                let mut parts = url.parse::<Uri>()?.into_parts();
                parts.path_and_query = Some(path.parse()?);
                url = Uri::from_parts(parts)?.to_string();
                continue;
            }
            let hash = |names| {
                Some(header(&response, names)?.trim_start_matches("W/").trim_matches('"'))
                    .filter(|text| is_hash(text))
            };
            let size = header(&response, &["x-linked-size"])
                .or(header(&response, &["content-length"]).filter(|_| moved.is_none()));
            let (Some(commit), Some(etag), Some(Ok(size))) =
                (hash(&["x-repo-commit"]), hash(&["x-linked-etag", "etag"]), size.map(str::parse))
            else {
                bail!(
                    "{} gives no commit, tag and size for {file}, as a hub would; check HF_ENDPOINT and any proxy",
                    self.endpoint
                )
            };
            return Ok(Some(Remote { commit: commit.into(), etag: etag.into(), size, url }));
        }
        bail!("it redirects {file} without end")
    }

    /// The file's bytes, and where they start: at `from` if the server can do that, else at 0.
    pub fn open(&self, remote: &Remote, from: u64) -> Result<(u64, impl Read + use<>)> {
        let request = self.agent.get(&remote.url);
        let response = self
            .call(if from > 0 { request.header("range", format!("bytes={from}-")) } else { request }, 10)?;
        match response.status().as_u16() {
            200 => Ok((0, response.into_body().into_reader())),
            206 => Ok((from, response.into_body().into_reader())),
            _ => bail!("the hub answers {}; try again later", response.status()),
        }
    }
}
