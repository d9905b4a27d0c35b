//! The one way in which mila reaches the network.

use std::time::Duration;

use anyhow::Result;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// A client for `url` that trusts the system's certificates. `patience` limits each wait for data and not the
/// whole transfer, which may rightly take hours.
pub(crate) fn agent(url: &str, patience: Duration) -> Result<Agent> {
    let mut config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("mila/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(PATIENCE))
        .timeout_connect(Some(PATIENCE))
        .timeout_per_write(Some(PATIENCE))
        .timeout_per_read(Some(patience));
    if matches!(url.parse::<Uri>()?.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        // To a proxy, these names would mean its own machine.
        config = config.proxy(None);
    }
    Ok(config.build().new_agent())
}
