//! `mila serve`

use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use mila_core::Device;

use super::Weights;
use super::output::{Output, note};
use super::sampling::{Cache, Speculation};
use crate::app::serve::{ServeOptions, Server};
use crate::infer::EngineOptions;
use crate::io::signals::Signals;

#[derive(Args)]
pub(super) struct Serve {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name; it is the model's id, as typed
    model: PathBuf,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value_t = ServeOptions::default().address.ip().to_string())]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().address.port())]
    port: u16,
    /// The key that clients must send [default: the MILA_API_KEY variable, else none]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// A name that a server without a key answers to, beside localhost and its addresses; it may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().batch)]
    batch: usize,
    /// The most sequences that wait their turn; a request beyond them gets 429
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().queue)]
    queue: usize,
    /// The most tokens in a sequence [default: the model's context]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The largest request; a larger one gets 413
    #[arg(long, value_name = "BYTES", default_value_t = ServeOptions::default().max_body)]
    max_body: usize,
    /// The most log-probabilities in an answer that is not streamed
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().max_logprobs)]
    max_logprobs: usize,
    /// How long a client may stall or stay idle
    #[arg(long, value_name = "SECONDS", default_value_t = ServeOptions::default().timeout.as_secs())]
    timeout: u64,
    /// How long requests get to finish after Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = ServeOptions::default().grace.as_secs())]
    grace: u64,
    /// Print a line for each sequence that ends and each request that fails
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    speculation: Speculation,
}

impl Serve {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        ensure!(!output.json, "`serve` prints no JSON; leave `--json` out");
        let Self { ref host, batch, queue, context, max_body, .. } = self;
        let addresses = (host.trim_matches(['[', ']']), self.port).to_socket_addrs();
        // Of a name's addresses, more clients reach the IPv4 one.
        let address = (addresses.ok().and_then(|all| all.min_by_key(|address| address.is_ipv6())))
            .with_context(|| format!("`{host}` is not an address; give one such as 127.0.0.1 or 0.0.0.0"))?;
        let from_variable = || std::env::var_os("MILA_API_KEY").map(|key| key.to_string_lossy().into_owned());
        let options = ServeOptions {
            address,
            model_id: self.model.display().to_string(),
            api_key: self.api_key.or_else(from_variable),
            allowed_hosts: self.allow_host.into_iter().chain([host.clone()]).collect(),
            engine: EngineOptions {
                batch,
                context,
                cache: self.cache.cache,
                draft_tokens: self.speculation.draft_tokens,
                ..EngineOptions::default()
            },
            queue,
            max_body,
            max_logprobs: self.max_logprobs,
            timeout: Duration::from_secs(self.timeout),
            grace: Duration::from_secs(self.grace),
            log: self.verbose.then(|| Arc::new(note) as _),
        };
        let model = self.speculation.open(&self.model, &self.weights, device)?;
        let stop = std::sync::Arc::default();
        Signals::default().catch(&stop, Some("stopping once the requests in progress end"))?;
        let server = Server::start(model, &options)?;
        note(&format!("Serving {} at http://{}/v1", options.model_id, server.address()));
        if !address.ip().is_loopback() && options.api_key.is_none() {
            note("anyone who reaches this address can use the model; `--api-key` limits that");
        }
        while server.is_running() && !stop.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(50));
        }
        server.stop()
    }
}
