//! Choosing a URL's proxy from the variables, as `huggingface_hub` does.
//!
//! `ureq`'s own choice ignores the URL's scheme, and connects directly if it can't read a variable.

use anyhow::{Context, Result};
use ureq::Proxy;
use ureq::http::Uri;

/// The proxy for `url`, with the name of the variable that gave it. `variable` reads the environment.
pub(super) fn choose(
    url: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<(String, Proxy)>> {
    let setting = |kind: &str| {
        let lower = format!("{kind}_proxy");
        let upper = lower.to_ascii_uppercase();
        [lower, upper].into_iter().find_map(|name| {
            let value = variable(&name).filter(|value| !value.trim().is_empty())?;
            Some((name, value))
        })
    };
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    // To a proxy, these names would mean its own machine.
    let is_local = matches!(&*host, "localhost" | "127.0.0.1" | "[::1]");
    let exempt = setting("no").map(|(_, list)| list.to_ascii_lowercase()).unwrap_or_default();
    if is_local || exempt.split(',').any(|entry| covers(entry.trim(), &host, url)) {
        return Ok(None);
    }
    let Some((name, value)) = url.scheme_str().and_then(setting).or_else(|| setting("all")) else {
        return Ok(None);
    };
    // With `socks5h` the proxy looks the host up. This machine may be unable to, and would give the name away.
    let proxy = Proxy::new(&value.trim().replacen("socks5://", "socks5h://", 1)).ok().with_context(|| {
        format!("{name} is no proxy that mila can use; give one as http://HOST:PORT or socks5://HOST:PORT")
    })?;
    Ok(Some((name, proxy)))
}

/// Whether an entry of `NO_PROXY` covers `url`. A name covers those under it too, and with a leading dot only those.
fn covers(entry: &str, host: &str, url: &Uri) -> bool {
    let scheme = url.scheme_str().unwrap_or_default();
    let port = url.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    let entry = entry.strip_prefix(&format!("{scheme}://")).unwrap_or(entry);
    let name = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry);
    let parent = name.trim_start_matches(['*', '.']);
    let is_under = !parent.is_empty() && host.ends_with(&format!(".{parent}"));
    name == "*" || name == host || name == host.trim_matches(['[', ']']) || is_under
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the proxy, given `variables` as in a shell.
    fn chosen(url: &str, variables: &str) -> Result<Option<String>> {
        let variable = |name: &str| {
            variables.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Ok(choose(&url.parse()?, variable)?.map(|(_, proxy)| proxy.host().to_owned()))
    }

    #[test]
    fn the_scheme_and_the_exemptions_decide() -> Result<()> {
        for (url, variables, proxy) in [
            ("https://a.test", "", None),
            ("https://a.test", "HTTP_PROXY=h", None),
            ("https://a.test", "ALL_PROXY=socks5://all;HTTPS_PROXY=http://s:1", Some("s")),
            ("http://a.test", "ALL_PROXY=socks5://all;HTTPS_PROXY=s", Some("all")),
            ("https://a.test", "HTTPS_PROXY=upper;https_proxy=lower", Some("lower")),
            ("https://a.test", "HTTPS_PROXY=;all_proxy=u:p@all:3", Some("all")),
            ("https://cdn.A.test", "ALL_PROXY=p;NO_PROXY=b.test, a.TEST", None),
            ("https://a.test", "ALL_PROXY=p;NO_PROXY=.a.test,", Some("p")),
            ("https://cdn.a.test", "ALL_PROXY=p;no_proxy=.a.test", None),
            ("https://data.test", "ALL_PROXY=p;NO_PROXY=a.test", Some("p")),
            ("https://a.test:8", "ALL_PROXY=p;NO_PROXY=a.test:8", None),
            ("https://a.test", "ALL_PROXY=p;NO_PROXY=a.test:8,http://a.test", Some("p")),
            ("https://[fd00::1]", "ALL_PROXY=p;NO_PROXY=fd00::1", None),
            ("https://a.test", "ALL_PROXY=p;NO_PROXY=b,*", None),
            ("http://localhost:8", "ALL_PROXY=p", None),
        ] {
            assert_eq!(chosen(url, variables)?.as_deref(), proxy, "{url} {variables}");
        }
        Ok(())
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_not_bypassed_or_quoted() {
        for value in ["ftp://me:KEY@p", "http://me:KEY KEY@p"] {
            let error = format!("{:#}", chosen("https://a.test", &format!("ALL_PROXY={value}")).unwrap_err());
            assert!(error.starts_with("ALL_PROXY is no proxy") && !error.contains("KEY"), "{error}");
        }
    }
}
