//! Keeping the secrets of URLs out of messages and files.

/// `url` without its user, password, query and fragment, any of which may be a key. It need not be a valid URL.
pub(crate) fn public_url(url: &str) -> String {
    let scheme_end = url.find(['/', '?', '#', '@']).filter(|&at| url[..at].ends_with(':'));
    let start = scheme_end.filter(|&at| url[at..].starts_with("//")).map_or(0, |at| at + 2);
    let (scheme, rest) = url.split_at(start);
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let host = authority.rsplit('@').next().unwrap_or_default();
    let port = host.rsplit(']').next().and_then(|end| end.split_once(':')).map(|(_, port)| port);
    // A port that is no number is really the start of a password in which `/`, `?` or `#` is not escaped.
    let is_cut_short = port.is_some_and(|port| port.parse::<u16>().is_err());
    let user_end = if is_cut_short { rest.rfind('@') } else { authority.rfind('@') };
    let place = &rest[user_end.map_or(0, |at| at + 1)..];
    format!("{scheme}{}", place.split(['?', '#']).next().unwrap_or_default())
}

/// `text` with each URL in it made [public](public_url).
#[cfg(any(feature = "cli", feature = "download"))]
pub(crate) fn with_public_urls(text: &str) -> String {
    let mut public = String::new();
    let mut rest = text;
    while let Some(start) = rest.find("://") {
        public += &rest[..start];
        rest = &rest[start..];
        let end = rest.find(|next: char| next.is_whitespace() || "\"`".contains(next)).unwrap_or(rest.len());
        public += &public_url(&rest[..end]);
        rest = &rest[end..];
    }
    public + rest
}

/// Applies [`public_url`] to each `url` key of a config, at any depth.
pub(crate) fn hide_secrets(config: &mut serde_json::Value) {
    match config {
        serde_json::Value::Object(keys) => {
            if let Some(serde_json::Value::String(url)) = keys.get_mut("url") {
                *url = public_url(url);
            }
            for value in keys.values_mut() {
                hide_secrets(value);
            }
        }
        serde_json::Value::Array(list) => {
            for item in list {
                hide_secrets(item);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn only_the_place_is_left() {
        for (url, public) in [
            ("https://host/a.txt", "https://host/a.txt"),
            ("https://host:8/pkg@1/a.txt?token=KEY@KEY", "https://host:8/pkg@1/a.txt"),
            ("https://KEY@host#KEY", "https://host"),
            ("http://KEY:KEY@KEY@[::1]:80/a?KEY#KEY", "http://[::1]:80/a"),
            ("http://[::1]/a@b", "http://[::1]/a@b"),
            ("socks5://KEY:KEY/KEY?KEY#KEY@host:1080", "socks5://host:1080"),
            ("KEY:KEY@host/a?next=https://KEY", "host/a"),
            ("", ""),
        ] {
            assert_eq!(public_url(url), public);
        }
    }

    #[cfg(feature = "cli")]
    #[test]
    fn urls_are_found_in_a_message() {
        let message = "why? \"http://a:KEY@b/c?KEY\" and `https://d#KEY`, me@home";
        assert_eq!(with_public_urls(message), "why? \"http://b/c\" and `https://d`, me@home");
    }

    #[test]
    fn no_query_is_left_whatever_comes_before_it() {
        let parts = ["http", ":", "//", "/", "@", "[", "]", "é", "8", "#", "?"];
        for case in 0..5000 {
            let random = Random::new(case);
            let part = |index| parts[random.below(index, parts.len() as u64) as usize];
            let url = String::from_iter((0..random.below(99, 9)).map(part)) + "?KEY";
            assert!(!public_url(&url).contains("KEY"), "{url}");
        }
    }
}
