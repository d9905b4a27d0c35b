//! Access control: the API key or, without one, checks of `Host` and `Origin`.
//!
//! Any web page can make a browser post to loopback and, by DNS rebinding, read the answer too. The browser then
//! sends the page's own name as `Host`, and the page as `Origin`.

use std::net::IpAddr;

use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, Uri, Version, header};
use sha2::{Digest, Sha256};

use super::ServeOptions;
use super::error::ApiError;

pub(super) fn check_key<B>(request: &Request<B>, key: &str) -> Result<(), ApiError> {
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let given =
        header.and_then(|value| value.split_once(' ')).filter(|pair| pair.0.eq_ignore_ascii_case("bearer"));
    let message = match given {
        // Comparing digests takes a time that says nothing of the key.
        Some((_, given)) if Sha256::digest(given.trim()) == Sha256::digest(key) => return Ok(()),
        Some(_) => "the API key is wrong",
        None => "this server needs an API key; send it as `Authorization: Bearer KEY`",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// Refuses a `Host` that is not this server's. Ports are not compared, as tunnels and containers change them.
pub(super) fn check_host<B>(request: &Request<B>, options: &ServeOptions) -> Result<(), ApiError> {
    let refuse = |message: String| Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_host", message));
    let mut named = Vec::from_iter(request.uri().authority().map(|target| target.as_str().as_bytes()));
    named.extend(request.headers().get_all(header::HOST).iter().map(|value| value.as_bytes()));
    // HTTP/1.0 needs no `Host`, and no browser leaves it out.
    if named.is_empty() && request.version() != Version::HTTP_10 {
        return refuse("the request has no `Host` header; send one with the server's address".into());
    }
    for name in named {
        let authority = Authority::try_from(name).ok().filter(|_| !name.contains(&b'@'));
        let Some(host) = authority.as_ref().map(Authority::host) else {
            return refuse("the request's `Host` is not a name; send the server's address".into());
        };
        // An IP address can't be rebound, and behind NAT a server does not know all of its own.
        let is_reachable = address(host).is_some() && !options.address.ip().is_loopback();
        if !is_reachable && !is_own(host, options) {
            return refuse(format!(
                "this server has no key, so it answers only to its own names; start it with `--api-key`, or with \
                 `--allow-host {host}`"
            ));
        }
    }
    Ok(())
}

pub(super) fn check_origin<B>(request: &Request<B>, options: &ServeOptions) -> Result<(), ApiError> {
    let Some(origin) = request.headers().get(header::ORIGIN) else { return Ok(()) };
    let is_local = Uri::try_from(origin.as_bytes()).is_ok_and(|page| match page.scheme_str() {
        Some("http" | "https") => page.host().is_some_and(|host| is_own(host, options)),
        // Desktop programs have schemes of their own, but a page can hide behind `null`.
        scheme => scheme.is_some(),
    });
    if is_local {
        return Ok(());
    }
    let message =
        "a web page of another machine can use this server only with a key; start it with `--api-key`";
    Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message))
}

/// Whether `name` is a host alone, with no scheme, port or wildcard.
pub(super) fn is_host(name: &str) -> bool {
    let is_bare = name.parse::<Authority>().is_ok_and(|authority| authority.host() == name);
    address(name).is_some() || (is_bare && !name.contains('*'))
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Whether `host` is loopback, or a name that the user gave.
fn is_own(host: &str, options: &ServeOptions) -> bool {
    let bare = |name: &str| name.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    let mut names = options.allowed_hosts.iter().map(String::as_str).chain(["localhost"]);
    address(host).is_some_and(|address| address.is_loopback()) || names.any(|name| bare(name) == bare(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_other_machines_reach_answers_to_any_address_and_to_no_other_name() {
        let options = ServeOptions { address: ([0, 0, 0, 0], 80).into(), ..ServeOptions::default() };
        for (host, is_answered) in [
            ("192.0.2.7:81", true),
            ("[fd00::1]", true),
            ("localhost", true),
            ("192.0.2.7.example.invalid", false),
        ] {
            let request = Request::builder().header(header::HOST, host).body(()).unwrap();
            assert_eq!(check_host(&request, &options).is_ok(), is_answered, "{host}");
        }
    }
}
