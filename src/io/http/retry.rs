//! Which failures are worth another try, and how long to wait for it.

use std::fmt;
use std::time::Duration;

use anyhow::{Error, Result};

use super::{Response, header};

/// The seconds before each retry, for a busy server that names no time, and for a broken connection.
const BUSY_WAITS: [f64; 5] = [1.0, 2.0, 4.0, 8.0, 8.0];
const BROKEN_WAITS: [f64; 5] = [0.0, 0.25, 0.5, 1.0, 2.0];
/// The hub counts requests over five minutes. A server that asks for much more is not waited for.
const LONGEST_WAIT_S: u64 = 600;

/// A failure that is worth a retry.
#[derive(Debug)]
pub(crate) struct Transient {
    message: String,
    /// Whether the server answered, as opposed to the connection's failing.
    is_busy: bool,
    /// The seconds that the server asked us to wait.
    asked_s: Option<u64>,
}

impl Transient {
    pub fn broken(message: String) -> Self {
        Self { message, is_busy: false, asked_s: None }
    }

    /// The error for `response`, if its status asks the client to try again later.
    pub(super) fn busy(host: &str, response: &Response) -> Option<Self> {
        let status = response.status();
        if !matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) {
            return None;
        }
        let renewal = header(response, "ratelimit").filter(|_| status == 429).and_then(quota_renewal_s);
        let asked_s = renewal.or_else(|| header(response, "retry-after")?.trim().parse().ok());
        let advice = match asked_s {
            Some(seconds) if seconds > LONGEST_WAIT_S => format!("; try again in {seconds} s, as it asks"),
            _ => String::new(),
        };
        Some(Self { message: format!("{host} answers {status}{advice}"), is_busy: true, asked_s })
    }
}

/// The seconds until a spent quota is renewed, from a `RateLimit` header such as `"resolvers";r=0;t=55`.
fn quota_renewal_s(limit: &str) -> Option<u64> {
    let number = |key: &str| {
        let mut pairs = limit.split([';', ',']).filter_map(|pair| pair.split_once('='));
        pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
    };
    // The time is rounded down.
    (number("r")? == 0).then_some(number("t")?.saturating_add(1))
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Transient {}

/// Which kinds of failure are retried, up to five times in a row.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    pub when_busy: bool,
    pub when_broken: bool,
}

impl Retries {
    pub const ALL: Self = Self { when_busy: true, when_broken: true };

    /// Calls `attempt` until it succeeds or fails for good, and reports each wait to `note`. An attempt that made
    /// progress sets its argument to true, which resets the count of failures.
    pub fn run<T>(
        self,
        note: &mut dyn FnMut(&str),
        mut attempt: impl FnMut(&mut bool) -> Result<T>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut came_further = false;
            let error = match attempt(&mut came_further) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if came_further {
                failures = 0;
            }
            let Some(seconds) = self.wait_s(&error, failures) else { return Err(error) };
            note(&format!("{error:#}; trying again in {seconds} s"));
            std::thread::sleep(Duration::from_secs_f64(seconds));
            failures += 1;
        }
    }

    fn wait_s(self, error: &Error, failures: usize) -> Option<f64> {
        let transient = error.downcast_ref::<Transient>()?;
        let is_retried = if transient.is_busy { self.when_busy } else { self.when_broken };
        if !is_retried {
            return None;
        }
        let waits = if transient.is_busy { &BUSY_WAITS } else { &BROKEN_WAITS };
        let usual = waits.get(failures)?;
        match transient.asked_s {
            Some(asked) => (asked <= LONGEST_WAIT_S).then_some(asked as f64),
            None => Some(*usual),
        }
    }
}

#[cfg(test)]
mod tests {
    use ureq::Body;

    use super::*;

    #[test]
    fn a_busy_server_is_waited_for_as_long_as_it_asks() {
        for (status, (name, value), failures, wait) in [
            (503, ("other", ""), 0, Some(1.0)),
            (500, ("other", ""), 4, Some(8.0)),
            (503, ("retry-after", "0"), 5, None),
            (429, ("retry-after", "7"), 0, Some(7.0)),
            (429, ("retry-after", "Fri, 31 Dec 1999 23:59:59 GMT"), 1, Some(2.0)),
            (429, ("retry-after", "86400"), 0, None),
            (429, ("ratelimit", "\"resolvers\";r=0; t=55"), 0, Some(56.0)),
            (429, ("ratelimit", "\"resolvers\";r=3;t=55"), 0, Some(1.0)),
            (501, ("retry-after", "1"), 0, None),
            (404, ("other", ""), 0, None),
        ] {
            let response = ureq::http::Response::builder().status(status).header(name, value);
            let busy = Transient::busy("host", &response.body(Body::builder().data("")).unwrap());
            assert_eq!(busy.and_then(|busy| Retries::ALL.wait_s(&busy.into(), failures)), wait, "{value}");
        }
    }
}
