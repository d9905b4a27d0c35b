//! The hub's download protocol: `HEAD` and `GET` on `ENDPOINT/OWNER/NAME/resolve/REVISION/FILE`.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::http::{Method, Uri};

use super::variables;
use crate::io::http::{self, Extras, MOST_REDIRECTS, Response, header};
use crate::io::secrets::public_url;

/// Whether `text` is a SHA-1 or a SHA-256. These become file names, so nothing else is accepted.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `text` can be a file's ETag: such a hash or, from a mirror, an MD5 in either case.
fn is_tag(text: &str) -> bool {
    is_hash(text) || (text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// A file on the hub.
pub(super) struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: u64,
    url: Uri,
}

/// What the hub says of a file.
pub(super) enum Entry {
    File(Remote),
    /// The commit has no such file, and so never will.
    Absent,
    /// The repository has no such branch, tag or commit.
    NoRevision,
    /// A 404 that gives no reason, as from a mirror or a proxy. The next request may find the file.
    NotFound,
}

pub(super) struct Client {
    http: http::Client,
    endpoint: Uri,
    name: String,
    token: Option<String>,
}

impl Client {
    pub fn new(name: &str) -> Result<Self> {
        let endpoint = http::parse(&variables::endpoint()).context("in HF_ENDPOINT")?;
        ensure!(endpoint.query().is_none(), "HF_ENDPOINT has a query; give only the mirror's address");
        let http = http::Client::new(variables::seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(http::TIMEOUT));
        Ok(Self { http, endpoint, name: name.into(), token: variables::token() })
    }

    /// The token, if `url` is the endpoint's or the hub's own. A redirect to plain HTTP or another port gets none.
    fn token_for(&self, url: &Uri) -> Option<&str> {
        let is_at = |host: &str| url.host().is_some_and(|own| own.eq_ignore_ascii_case(host));
        let is_at_endpoint = self.endpoint.host().is_some_and(is_at);
        let is_same_origin =
            is_at_endpoint && url.scheme() == self.endpoint.scheme() && url.port() == self.endpoint.port();
        let is_usual_https = url.scheme_str() == Some("https") && matches!(url.port_u16(), None | Some(443));
        let is_hub = is_usual_https && (is_at_endpoint || is_at("huggingface.co") || is_at("hf.co"));
        self.token.as_deref().filter(|_| is_same_origin || is_hub)
    }

    fn refusal(&self, response: &Response) -> anyhow::Error {
        let name = &self.name;
        let status = response.status();
        if !matches!(status.as_u16(), 401 | 403) {
            return anyhow::anyhow!("the hub answers {status} for `{name}`");
        }
        let fix = if variables::withholds_token() {
            "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"
        } else if self.token.is_some() {
            "check that the token in HF_TOKEN, or the stored one, may read it"
        } else {
            "set HF_TOKEN"
        };
        anyhow::anyhow!(
            "the hub refuses `{name}` ({status}); check the name, and if the model is gated or private, accept \
             its terms and {fix}"
        )
    }

    /// Asks about a file, once. `timeout` limits each exchange.
    pub fn describe(&self, revision: &str, file: &str, timeout: Option<Duration>) -> Result<Entry> {
        let endpoint = self.endpoint.to_string();
        let endpoint = endpoint.trim_end_matches('/');
        let revision = revision.replace('/', "%2F");
        let mut url = http::parse(&format!("{endpoint}/{}/resolve/{revision}/{file}", self.name))?;
        let mut commit = None;
        let mut etag = None;
        let mut size = None;
        for _ in 0..=MOST_REDIRECTS {
            let extras = Extras { token: self.token_for(&url), timeout, from: 0 };
            let response = self.http.send(Method::HEAD, &url, extras)?;
            match (response.status().as_u16(), header(&response, "x-error-code")) {
                (200..=399, _) => {}
                (_, Some("EntryNotFound")) => return Ok(Entry::Absent),
                (_, Some("RevisionNotFound")) => return Ok(Entry::NoRevision),
                (404, _) => return Ok(Entry::NotFound),
                _ => return Err(self.refusal(&response)),
            }
            let next = http::redirect(&url, &response)?;
            let tag = |name| {
                let text = header(&response, name)?.trim_start_matches("W/").trim_matches('"');
                is_tag(text).then(|| text.to_owned())
            };
            let number = |name| header(&response, name)?.parse::<u64>().ok();
            // A redirect to a file server describes the file in `X-Linked` headers, and itself in the plain ones.
            commit = commit.or(tag("x-repo-commit").filter(|text| is_hash(text)));
            etag = etag.or(tag("x-linked-etag")).or(tag("etag").filter(|_| next.is_none()));
            size = size.or(number("x-linked-size")).or(number("content-length").filter(|_| next.is_none()));
            if let (Some(commit), Some(etag), Some(size)) = (commit.clone(), etag.clone(), size) {
                return Ok(Entry::File(Remote { commit, etag, size, url }));
            }
            url = next.with_context(|| {
                format!(
                    "{} gives no commit, tag and size for {file}, as a hub would; check HF_ENDPOINT and any proxy",
                    public_url(endpoint)
                )
            })?;
        }
        bail!("the hub redirects {file} more than {MOST_REDIRECTS} times")
    }

    /// The file's bytes, and where they start: at `from` if the server can do that, else at 0.
    pub fn open(&self, remote: &Remote, from: u64) -> Result<(u64, impl Read + use<>)> {
        let get = |to_file_server: bool| {
            self.http.get(&remote.url, |url| {
                let token = self.token_for(url).filter(|_| to_file_server || *url == remote.url);
                Extras { token, from, timeout: None }
            })
        };
        let mut response = get(false)?;
        // A file server's links are signed, but one that shares a mirror's address may ask for the token.
        if matches!(response.status().as_u16(), 401 | 403) && self.token.is_some() {
            response = get(true)?;
        }
        match response.status().as_u16() {
            200 => Ok((0, response.into_body().into_reader())),
            206 => Ok((from, response.into_body().into_reader())),
            _ => Err(self.refusal(&response)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_goes_only_to_the_endpoint_and_to_the_hub() {
        for (endpoint, url, is_sent) in [
            ("https://mirror.test", "https://MIRROR.test/a", true),
            ("https://mirror.test", "https://huggingface.co/a", true),
            ("http://mirror.test:8", "http://mirror.test:8/a", true),
            ("http://mirror.test", "https://mirror.test/a", true),
            ("https://mirror.test", "http://mirror.test/a", false),
            ("https://mirror.test", "https://mirror.test:8/a", false),
            ("https://mirror.test", "http://huggingface.co/a", false),
            ("https://huggingface.co", "https://cdn.hf.co/a", false),
            ("https://huggingface.co", "https://huggingface.co@other.test/a", false),
        ] {
            let client = Client {
                http: http::Client::new(http::TIMEOUT),
                endpoint: endpoint.parse().unwrap(),
                name: String::new(),
                token: Some("token".into()),
            };
            assert_eq!(client.token_for(&url.parse().unwrap()).is_some(), is_sent, "{endpoint} {url}");
        }
    }
}
