//! The parameters of a request that say how tokens are sampled.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::ApiError;
use super::fields::Fields;
use crate::infer::{Bounds, Sampling, new_seed};

/// Every stop string and every bias is applied at every token, on the thread that all requests share.
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 1024;
const MOST_BIASES: usize = 1024;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number")]
enum Whole {
    Positive(u64),
    Negative(i64),
}

/// A request's fields, and the sampling parameters that have been read from them so far.
pub(super) struct Parameters {
    pub fields: Fields,
    pub sampling: Sampling,
    bounds: Bounds,
}

impl Parameters {
    /// Reads the parameters that both APIs have.
    pub fn read(fields: Fields, defaults: &Sampling, bounds: Bounds) -> Result<Self, ApiError> {
        let mut this = Self { fields, sampling: Sampling { seed: new_seed(), ..defaults.clone() }, bounds };
        this.set("temperature", |to, value| to.temperature = value)?;
        // To OpenAI, 0 keeps the likeliest token alone.
        this.set("top_p", |to, value: f64| to.top_p = if value == 0.0 { f64::MIN_POSITIVE } else { value })?;
        this.set("min_p", |to, value| to.min_p = value)?;
        this.set("repetition_penalty", |to, value| to.repetition_penalty = value)?;
        this.set("frequency_penalty", |to, value| to.frequency_penalty = value)?;
        this.set("presence_penalty", |to, value| to.presence_penalty = value)?;
        this.set("ignore_eos", |to, value| to.ignore_eos = value)?;
        this.set("seed", |to, value| match value {
            Whole::Positive(seed) => to.seed = seed,
            Whole::Negative(seed) => to.seed = seed.cast_unsigned(),
        })?;
        this.read_top_k()?;
        this.read_stops()?;
        this.read_biases()?;
        Ok(this)
    }

    /// Reads one parameter and checks it at once, so that an error can name its key. Returns whether the request has it.
    pub fn set<T: DeserializeOwned>(
        &mut self,
        key: &'static str,
        assign: impl FnOnce(&mut Sampling, T),
    ) -> Result<bool, ApiError> {
        let Some(value) = self.fields.optional(key)? else { return Ok(false) };
        assign(&mut self.sampling, value);
        self.check(key)?;
        Ok(true)
    }

    fn check(&self, key: &str) -> Result<(), ApiError> {
        // The library calls `logprobs` and `top_logprobs` by the name `alternatives`.
        let invalid =
            |error: anyhow::Error| ApiError::invalid(key, error.to_string().replace("alternatives", key));
        self.sampling.check(self.bounds).map_err(invalid)
    }

    fn read_top_k(&mut self) -> Result<(), ApiError> {
        match self.fields.optional("top_k")? {
            None => {}
            Some(Whole::Positive(count)) => self.sampling.top_k = count.try_into().unwrap_or(usize::MAX),
            // This is how vLLM's clients turn it off.
            Some(Whole::Negative(-1)) => self.sampling.top_k = 0,
            Some(Whole::Negative(_)) => return Err(ApiError::invalid("top_k", "`top_k` must be 0 or more")),
        }
        Ok(())
    }

    fn read_stops(&mut self) -> Result<(), ApiError> {
        self.set("stop", |to, value| match value {
            Stops::One(stop) => to.stop = vec![stop],
            Stops::Many(stops) => to.stop = stops,
        })?;
        let stops = &self.sampling.stop;
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
            let message = format!("`stop` takes at most {MOST_STOPS} strings of {MOST_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", message));
        }
        Ok(())
    }

    fn read_biases(&mut self) -> Result<(), ApiError> {
        const KEY: &str = "logit_bias";
        let biases: BTreeMap<String, f64> = self.fields.optional(KEY)?.unwrap_or_default();
        if biases.len() > MOST_BIASES {
            return Err(ApiError::invalid(KEY, format!("`{KEY}` takes at most {MOST_BIASES} ids")));
        }
        for (id, bias) in biases {
            let no_id = |_| {
                ApiError::invalid(KEY, format!("`{KEY}` has the key `{id}`; give a token id, from /tokenize"))
            };
            self.sampling.logit_bias.insert(id.parse().map_err(no_id)?, bias);
        }
        self.check(KEY)
    }
}
