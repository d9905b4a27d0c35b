//! An OpenAI-compatible HTTP server over the continuous batching [`Engine`].
//!
//! One thread speaks HTTP, another steps the engine, and two workers tokenize prompts. In the order of a request:
//!
//! | File | Job |
//! |---|---|
//! | `connections.rs` | accepts connections, times them out, and shuts down gracefully |
//! | `routes.rs`, `access.rs` | routing and the body's limits; the API key, `Host` and `Origin` checks |
//! | `request.rs`, `fields.rs` | parse the JSON body into token ids and sampling parameters |
//! | `parameters.rs`, `format.rs` | the sampling parameters; `response_format` |
//! | `chat.rs`, `messages.rs`, `tools.rs` | a chat's prompt, from its messages and tools |
//! | `reply/` | the grammar of a reply, and taking one apart into reasoning, content and calls |
//! | `scheduler.rs` | the bounded queue, and the loop that admits, preempts and steps sequences |
//! | `deltas.rs` | the channel that takes each step's output back to its request, with backpressure |
//! | `answer.rs`, `logprobs.rs`, `sse.rs` | the response's JSON, whole or as server-sent events |
//! | `budget.rs` | limits the log-probabilities that non-streamed responses hold in memory |
//! | `tokenize.rs`, `metrics.rs` | the routes that vLLM has beside OpenAI's |
//! | `error.rs` | errors in OpenAI's format |

mod access;
mod answer;
mod budget;
mod chat;
mod connections;
mod deltas;
mod error;
mod fields;
mod format;
mod logprobs;
mod messages;
mod metrics;
mod parameters;
mod reply;
mod request;
mod routes;
mod scheduler;
mod sse;
mod tokenize;
mod tools;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;

use crate::infer::{Engine, EngineOptions};
use crate::model::LanguageModel;

/// How many tokens of echoed prompts a step can score, even beside a full batch. Each takes a row of logits.
const ECHO_ROWS: usize = 96;

/// Where a [`Server`] listens, and its limits.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The default is `127.0.0.1:8080`, which only this machine reaches. Port 0 takes any free one.
    pub address: SocketAddr,
    /// The model's id in requests and answers. The default is `mila`.
    pub model_id: String,
    /// An API key. If it is set, every route but `/health` needs it, as `Authorization: Bearer KEY`.
    pub api_key: Option<String>,
    /// The host names that a server without a key answers to, beside `localhost` and its addresses.
    pub allowed_hosts: Vec<String>,
    /// The engine's batch size, token budget, context and KV cache dtype.
    pub engine: EngineOptions,
    /// The most sequences that wait for a place in the batch. A request beyond them gets 429.
    pub queue: usize,
    /// The most bytes in a request's body. A longer one gets 413.
    pub max_body: usize,
    /// The most log-probabilities in an answer that is not streamed. All such answers together hold four times that.
    pub max_logprobs: usize,
    /// How long a client may take to send its headers or its body, leave a response unread, or stay idle.
    pub timeout: Duration,
    /// How long requests get to finish once the server is told to stop.
    pub grace: Duration,
    /// A callback that gets a line for each sequence that ends and each request that fails.
    #[allow(clippy::type_complexity, reason = "an alias would be one more public name")]
    pub log: Option<Arc<dyn Fn(&str) + Send + Sync>>,
}

/// The API key is left out.
impl fmt::Debug for ServeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("ServeOptions");
        options.field("address", &self.address).field("model_id", &self.model_id).finish_non_exhaustive()
    }
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8080).into(),
            model_id: "mila".into(),
            api_key: None,
            allowed_hosts: Vec::new(),
            engine: EngineOptions::default(),
            queue: 128,
            max_body: 1 << 20,
            max_logprobs: 1 << 19,
            timeout: Duration::from_secs(30),
            grace: Duration::from_secs(5),
            log: None,
        }
    }
}

impl ServeOptions {
    fn log(&self, line: fmt::Arguments<'_>) {
        if let Some(log) = &self.log {
            // A line may quote a request, and so hold control characters.
            log(&line.to_string().replace(char::is_control, " "));
        }
    }

    fn check(&self) -> Result<()> {
        const MOST_QUEUED: usize = 1 << 16;
        ensure!(self.queue <= MOST_QUEUED, "`queue` must be at most {MOST_QUEUED}, got {}", self.queue);
        ensure!(self.max_body > 0, "`max_body` must be at least 1 byte");
        const MOST_LOGPROBS: usize = 1 << 26;
        ensure!(
            self.max_logprobs <= MOST_LOGPROBS,
            "`max_logprobs` must be at most {MOST_LOGPROBS}, got {}",
            self.max_logprobs
        );
        for name in &self.allowed_hosts {
            ensure!(
                access::is_host(name),
                "the allowed host `{name}` must be a name alone, such as llm.example.com"
            );
        }
        let timeout = self.timeout;
        let day = Duration::from_secs(86_400);
        ensure!(
            !timeout.is_zero() && timeout <= day,
            "`timeout` must be above 0 and at most a day, got {timeout:?}"
        );
        let fits_a_header = |key: &str| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.api_key.as_deref().is_none_or(fits_a_header),
            "the API key, from `--api-key` or MILA_API_KEY, must be one or more visible ASCII characters, with no space"
        );
        Ok(())
    }
}

/// A model behind OpenAI's `/v1/models`, `/v1/completions` and `/v1/chat/completions`. It runs on threads of
/// its own until it is stopped or dropped.
///
/// ```
/// use mila::{LanguageModel, ServeOptions, Server};
///
/// # let folder = "tests/fixtures/formats/version-1-moe";
/// let model = LanguageModel::open(folder, &mila::default_device()?)?;
/// let mut options = ServeOptions::default();
/// options.address.set_port(0);
/// let server = Server::start(model, &options)?;
/// println!("the base URL is http://{}/v1", server.address());
/// server.stop()?;
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a server stops when it is dropped"]
pub struct Server {
    address: SocketAddr,
    /// Dropping this sender tells the threads to end.
    running: Option<oneshot::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Builds the model for decoding and listens. Requests are answered from the moment that it returns.
    pub fn start(model: LanguageModel, options: &ServeOptions) -> Result<Self> {
        options.check()?;
        let engine = Engine::new(model, &EngineOptions { prompt_rows: ECHO_ROWS, ..options.engine })?;
        // Any request may fill the context.
        engine.cache().expect_room(1, engine.bounds().context, "lower `--context`, or use `--cache f16`")?;
        let parser = request::RequestParser::new(&engine, &options.model_id)?;
        let listener = TcpListener::bind(options.address)
            .with_context(|| format!("can't listen on {}; choose another port or host", options.address))?;
        let metrics = Arc::new(metrics::Metrics::new(&options.model_id)?);
        let (queue, scheduler) = scheduler::open(engine, options, metrics.clone());
        let (running, stop) = oneshot::channel();
        let mut server =
            Self { address: listener.local_addr()?, running: Some(running), threads: Vec::new() };
        let routes = routes::Routes::new(parser, queue, metrics, options);
        let connections = connections::Connections::new(listener, routes)?;
        let named = |name: &str| thread::Builder::new().name(name.into());
        server.threads.push(named("mila-http").spawn(move || connections.serve(stop))?);
        server.threads.push(named("mila-scheduler").spawn(move || scheduler.run())?);
        Ok(server)
    }

    /// The address that the server listens on. If port 0 was asked for, this has the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether the server still answers. It ends by itself only if a component panics.
    pub fn is_running(&self) -> bool {
        !self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Takes no more connections, and waits for the requests in progress. Those that outlast
    /// [`grace`](ServeOptions::grace) end with an error.
    pub fn stop(mut self) -> Result<()> {
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        self.running = None;
        let ended = Vec::from_iter(self.threads.drain(..).map(JoinHandle::join));
        ensure!(ended.iter().all(Result::is_ok), "a thread of the server panicked");
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A panic has been printed already.
        let _ = self.join();
    }
}
