//! A layer that uses all that a trace offers.

use std::sync::Once;

use mila::lazy::LazyTensor;
use mila::nn::{
    Attention, AttentionConfig, Dropout, DropoutConfig, Init, Linear, LinearConfig, Parameter, Trace, Traced,
};
use mila::{Result, prelude::*};
use serde_json::{Value, json};

#[config(new(width))]
pub struct MixerConfig {
    #[config(inherit)]
    pub width: usize,
    pub dropout: f64,
}

/// A gated recurrence over a short convolution, beside attention. It calls `inner` twice.
#[derive(Clone, Module)]
pub struct Mixer {
    taps: Parameter,
    inner: Linear,
    attention: Attention,
    dropout: Dropout,
}

impl Formula for Mixer {
    type Config = MixerConfig;

    fn declare(MixerConfig { width, dropout }: MixerConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            taps: Parameter::new([3, width], Init::Normal { std: 0.3 }, device),
            inner: Linear::declare(LinearConfig::new(width, width), device)?,
            attention: Attention::declare(AttentionConfig::new(width, 2), device)?,
            dropout: Dropout::declare(DropoutConfig::new(dropout), device)?,
        })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let recent = (trace.window(x, 3)? * trace.parameter(&self.taps)?)?.sum(2)?;
        let decay = trace.tap("decay", &trace.call(&self.inner, x)?.sigmoid())?;
        let state = trace.scan(&decay, &(recent * (1 - &decay)?)?)?;
        let mixed = (state + trace.call(&self.attention, x)?)?;
        trace.call(&self.inner, &trace.call(&self.dropout, &mixed)?)
    }
}

/// A model with a mixer in its first block, the example's convolution in its second, and the catalogue in its third.
pub fn hybrid(vocab: usize) -> Value {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        mila::nn::register::<Traced<Mixer>>("mixer").unwrap();
        mila::nn::register::<Traced<crate::example::Conv>>("traced_conv").unwrap();
    });
    json!({"vocab": vocab, "context": 160, "width": 12, "layers": 3, "embedding": "embedding",
           "block": {"attention": {"type": "mixer"}, "mlp": {"hidden": 7}},
           "overrides": [{"layers": [1], "attention": {"type": "traced_conv", "taps": 4}},
                         {"layers": [2], "attention": {"type": "prelu"}, "mlp": {"type": "softmin", "dim": -1}}]})
}
