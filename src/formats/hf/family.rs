//! The architectures of transformers that mila maps, and what their configs leave unsaid.

use anyhow::{Context, Result};
use mila_core::ActivationFunction;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Gpt2,
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Mixtral,
    GraniteMoe,
}

/// transformers' names. Export writes the first for each function.
pub(super) const ACTIVATIONS: [(&str, ActivationFunction); 13] = [
    ("gelu", ActivationFunction::Gelu),
    ("gelu_python", ActivationFunction::Gelu),
    ("gelu_new", ActivationFunction::GeluTanh),
    ("gelu_pytorch_tanh", ActivationFunction::GeluTanh),
    ("gelu_python_tanh", ActivationFunction::GeluTanh),
    ("gelu_fast", ActivationFunction::GeluTanh),
    ("gelu_accurate", ActivationFunction::GeluTanh),
    ("silu", ActivationFunction::Silu),
    ("swish", ActivationFunction::Silu),
    ("relu", ActivationFunction::Relu),
    ("relu2", ActivationFunction::ReluSquared),
    ("sigmoid", ActivationFunction::Sigmoid),
    ("tanh", ActivationFunction::Tanh),
];

impl Family {
    pub const ALL: [Self; 7] =
        [Self::Gpt2, Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3, Self::Mixtral, Self::GraniteMoe];

    pub fn named(model_type: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|family| family.model_type() == model_type).with_context(|| {
            format!(
                "`model_type` is `{model_type}`; mila reads {}",
                Self::ALL.map(Self::model_type).join(", ")
            )
        })
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Gpt2 => ("gpt2", "GPT2LMHeadModel"),
            Self::Llama => ("llama", "LlamaForCausalLM"),
            Self::Mistral => ("mistral", "MistralForCausalLM"),
            Self::Qwen2 => ("qwen2", "Qwen2ForCausalLM"),
            Self::Qwen3 => ("qwen3", "Qwen3ForCausalLM"),
            Self::Mixtral => ("mixtral", "MixtralForCausalLM"),
            Self::GraniteMoe => ("granitemoe", "GraniteMoeForCausalLM"),
        }
    }

    pub fn model_type(self) -> &'static str {
        self.names().0
    }

    pub fn class(self) -> &'static str {
        self.names().1
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::Mixtral | Self::GraniteMoe)
    }

    /// Whether `attention_bias` gives all four projections a bias.
    pub fn reads_attention_bias(self) -> bool {
        matches!(self, Self::Llama | Self::Qwen3 | Self::GraniteMoe)
    }

    /// Second names of settings, each with its first.
    pub fn aliases(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Gpt2 => &[
                ("hidden_size", "n_embd"),
                ("max_position_embeddings", "n_positions"),
                ("num_attention_heads", "n_head"),
                ("num_hidden_layers", "n_layer"),
            ],
            Self::Mixtral => &[("num_experts", "num_local_experts")],
            _ => &[],
        }
    }

    /// What transformers takes for a key that is absent. Old versions leave out whatever equals its default.
    pub fn defaults(self) -> Value {
        let mut defaults = json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        });
        let qwen = |head_dim: Option<usize>| {
            json!({
                "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": head_dim,
                "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
            })
        };
        let own = match self {
            Self::Gpt2 => {
                return json!({
                    "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
                    "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
                    "embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "scale_attn_weights": true,
                });
            }
            Self::Llama => json!({}),
            Self::Mistral => json!({
                "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                "sliding_window": 4096,
            }),
            Self::Qwen2 => qwen(None),
            Self::Qwen3 => qwen(Some(128)),
            Self::Mixtral => json!({
                "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
            }),
            Self::GraniteMoe => json!({
                "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
                "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
            }),
        };
        mila_nn::json::merge(&mut defaults, &own);
        defaults
    }
}
