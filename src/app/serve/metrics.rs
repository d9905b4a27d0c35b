//! `/metrics`: the server's counts and timings for Prometheus, under vLLM's names, so that its dashboards work.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::infer::Finish;

/// Each choice of a request counts as one request, as it does in vLLM.
pub(super) struct Metrics {
    registry: Registry,
    pub running: IntGauge,
    waiting: IntGauge,
    pub cache_usage: Gauge,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    pub preemptions: IntCounter,
    pub guessed: IntCounter,
    pub accepted: IntCounter,
    /// By the reason for which they ended.
    pub finished: IntCounterVec,
    queue_time: Histogram,
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
    time_per_output_token: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    latency: Histogram,
    request_prompt_tokens: Histogram,
    request_generation_tokens: Histogram,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new(model_id: &str) -> Result<Self> {
        let registry = Registry::new();
        let labels = HashMap::from([("model_name".to_owned(), model_id.to_owned())]);
        let named =
            |name: &str, help: &str| Opts::new(format!("vllm:{name}"), help).const_labels(labels.clone());
        let gauge = |name, help| register(&registry, IntGauge::with_opts(named(name, help)));
        let counter = |name, help| register(&registry, IntCounter::with_opts(named(name, help)));
        let histogram = |name, help, least| {
            let options =
                HistogramOpts::from(named(name, help)).buckets(exponential_buckets(least, 2.0, 21)?);
            register(&registry, Histogram::with_opts(options))
        };
        let seconds = |name, help| histogram(name, help, 0.001);
        let finished = named("request_success_total", "Requests that ended, by their reason.");
        let finished = register(&registry, IntCounterVec::new(finished, &["finished_reason"]))?;
        for reason in ["stop", "length", "abort", "error"] {
            finished.with_label_values(&[reason]);
        }
        let cache_usage =
            named("kv_cache_usage_perc", "The running requests' tokens, as a share of a full batch's.");
        Ok(Self {
            running: gauge("num_requests_running", "Requests in the engine.")?,
            waiting: gauge("num_requests_waiting", "Requests that wait for a place in the batch.")?,
            cache_usage: register(&registry, Gauge::with_opts(cache_usage))?,
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens, cached or not.")?,
            generation_tokens: counter("generation_tokens_total", "New tokens.")?,
            prefix_queries: counter(
                "prefix_cache_queries_total",
                "Prompt tokens looked for in the prefix cache.",
            )?,
            prefix_hits: counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")?,
            preemptions: counter("num_preemptions_total", "Times that a request gave up its KV cache.")?,
            guessed: counter("spec_decode_num_draft_tokens_total", "Guessed tokens that were verified.")?,
            accepted: counter("spec_decode_num_accepted_tokens_total", "Guessed tokens that were right.")?,
            finished,
            queue_time: seconds("request_queue_time_seconds", "From arrival to a place in the batch.")?,
            time_to_first_token: seconds("time_to_first_token_seconds", "From arrival to the first token.")?,
            inter_token_latency: seconds("inter_token_latency_seconds", "From one token to the next.")?,
            time_per_output_token: seconds(
                "request_time_per_output_token_seconds",
                "A request's mean of those.",
            )?,
            prefill_time: seconds(
                "request_prefill_time_seconds",
                "From a place in the batch to the first token.",
            )?,
            decode_time: seconds("request_decode_time_seconds", "From the first token to the last.")?,
            latency: seconds("e2e_request_latency_seconds", "From arrival to the last token.")?,
            request_prompt_tokens: histogram("request_prompt_tokens", "A request's prompt tokens.", 1.0)?,
            request_generation_tokens: histogram(
                "request_generation_tokens",
                "A request's new tokens.",
                1.0,
            )?,
            registry,
        })
    }

    /// All metrics in Prometheus's text format. `sequences` is how many run or wait.
    pub fn text(&self, sequences: usize) -> Result<String> {
        self.waiting.set((sequences as i64 - self.running.get()).max(0));
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}

/// When a sequence reached each stage.
pub(super) struct Timing {
    queued: Instant,
    admitted: Instant,
    /// Those of its first update and of its latest.
    updates: Option<(Instant, Instant)>,
}

impl Timing {
    pub fn new(queued: Instant) -> Self {
        Self { queued, admitted: queued, updates: None }
    }

    pub fn has_updates(&self) -> bool {
        self.updates.is_some()
    }

    pub fn seconds(&self) -> f64 {
        self.queued.elapsed().as_secs_f64()
    }

    /// Records that it got a place in the batch, where `reused` of its `prompt` tokens were cached.
    pub fn admit(&mut self, prompt: usize, reused: usize, metrics: &Metrics) {
        self.admitted = Instant::now();
        metrics.queue_time.observe(self.seconds());
        metrics.prefix_queries.inc_by(prompt as u64);
        metrics.prefix_hits.inc_by(reused as u64);
    }

    /// Records a step that gave it `new` tokens.
    pub fn update(&mut self, prompt: usize, new: usize, metrics: &Metrics) {
        let now = Instant::now();
        if let Some((_, latest)) = &mut self.updates {
            metrics.inter_token_latency.observe((now - std::mem::replace(latest, now)).as_secs_f64());
        } else {
            self.updates = Some((now, now));
            metrics.prompt_tokens.inc_by(prompt as u64);
            metrics.time_to_first_token.observe(self.seconds());
            metrics.prefill_time.observe((now - self.admitted).as_secs_f64());
        }
        metrics.generation_tokens.inc_by(new as u64);
    }

    /// Records its end, with `new` tokens in all.
    pub fn end(&self, finish: Finish, prompt: usize, new: usize, metrics: &Metrics) {
        let reason = match finish {
            Finish::Length | Finish::Context => "length",
            Finish::Eos | Finish::Stop => "stop",
            Finish::Cancelled => "abort",
            Finish::Stuck => "error",
        };
        metrics.finished.with_label_values(&[reason]).inc();
        metrics.latency.observe(self.seconds());
        metrics.request_prompt_tokens.observe(prompt as f64);
        metrics.request_generation_tokens.observe(new as f64);
        let Some((first, latest)) = self.updates else { return };
        let decoding = (latest - first).as_secs_f64();
        metrics.decode_time.observe(decoding);
        if new > 1 {
            metrics.time_per_output_token.observe(decoding / (new - 1) as f64);
        }
    }
}
