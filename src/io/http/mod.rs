//! The one way in which mila reaches the network. No error from here holds a URL's secret.

mod proxy;
mod retry;

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use oxiri::{Iri, IriRef};
pub(crate) use retry::{Retries, Transient};
use ureq::http::{Method, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Error};

use crate::io::secrets::{public_url, with_public_urls};

pub(crate) type Response = ureq::http::Response<Body>;

/// The default timeout for each read or write.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const MOST_REDIRECTS: usize = 20;

pub(crate) fn parse(url: &str) -> Result<Uri> {
    let is_whole = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some();
    url.parse().ok().filter(is_whole).with_context(|| format!("`{}` is not a valid URL", public_url(url)))
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where the response to a request for `url` leads, if it is a redirect.
pub(crate) fn redirect(url: &Uri, response: &Response) -> Result<Option<Uri>> {
    let location = header(response, "location").filter(|_| response.status().is_redirection());
    let Some(location) = location else { return Ok(None) };
    // Servers leave characters unescaped that the standard forbids, so only the result is checked.
    let target = Iri::parse_unchecked(url.to_string()).resolve_unchecked(&IriRef::parse_unchecked(location));
    parse(target.as_str()).map(Some).context("the server's redirect is broken")
}

/// What a request has beside its method and its URL.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    /// A bearer token. A user and a password in the URL take its place.
    pub token: Option<&'a str>,
    /// The offset at which to resume a download, sent as a `Range` header.
    pub from: u64,
    /// A limit on the whole exchange.
    pub timeout: Option<Duration>,
}

/// An HTTP client that trusts the system's certificates, and takes its proxies from the environment.
pub(crate) struct Client(Agent);

impl Client {
    /// `timeout` limits each wait for data and not the whole transfer, which may rightly take hours.
    pub fn new(timeout: Duration) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("mila/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each hop of a redirect gets its own proxy, and its own answer to whether it may see a token.
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_write(Some(TIMEOUT))
            .timeout_per_read(Some(timeout));
        Self(config.build().new_agent())
    }

    /// Sends one request, and follows no redirect. An error that is worth a retry is a [`Transient`].
    pub fn send(&self, method: Method, url: &Uri, extras: Extras<'_>) -> Result<Response> {
        let mut request =
            ureq::http::Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        let has_user = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
        if let Some(token) = extras.token.filter(|_| !has_user) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if extras.from > 0 {
            request = request.header("range", format!("bytes={}-", extras.from));
        }
        let request = request.body(()).context("the token has a character that HTTP can't carry")?;
        let (variable, proxy) = proxy::choose(url, |name| std::env::var(name).ok())?.unzip();
        let request = self.0.configure_request(request).proxy(proxy).timeout_global(extras.timeout).build();
        let host = url.host().unwrap_or_default();
        let response = self.0.run(request).map_err(|error| {
            let route = variable.map_or(String::new(), |name| format!(" through the proxy in {name}"));
            let message = format!("can't reach {host}{route} ({})", with_public_urls(&error.to_string()));
            if is_transient(&error) { Transient::broken(message).into() } else { anyhow!(message) }
        })?;
        match Transient::busy(host, &response) {
            Some(busy) => Err(busy.into()),
            None => Ok(response),
        }
    }

    /// A `GET` that follows redirects. `extras` is called with the URL of each hop.
    pub fn get<'a>(&self, url: &Uri, extras: impl Fn(&Uri) -> Extras<'a>) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(Method::GET, &url, extras(&url))?;
            let Some(next) = redirect(&url, &response)? else { return Ok(response) };
            url = next;
        }
        bail!("the server redirects more than {MOST_REDIRECTS} times")
    }
}

fn is_transient(error: &Error) -> bool {
    match error {
        // These are a certificate that is not trusted, and a proxy that refuses its password.
        Error::Io(error) => !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied),
        Error::Timeout(_) | Error::HostNotFound | Error::ConnectionFailed => true,
        _ => false,
    }
}
