//! The built-in components, each beside its config.
//!
//! To add one, write its file, and give it a `mod` line and a row of the table below. `mila::nn` exports all that is
//! public here.

mod activation;
mod attention;
mod causal_conv;
mod delta_net;
mod dropout;
mod embedding;
mod functions;
mod linear;
mod loss;
mod mlp;
mod moe;
mod norm;
mod reshape;
mod rope;
mod sequential;
mod short_conv;
pub(crate) mod table;

pub use functions::NoSettings;
pub(crate) use linear::{trained_form, unfrozen_grad, weights_for};
pub use loss::Loss;
pub use rope::{RopeConfig, RopeScaling};
pub use sequential::Sequential;

// The module that no config can name.
crate::tree::debug_as_tree!(Sequential);

// A row exports its types, registers the first of them under the `"type"` that configs use, and gives that one `Debug`
// and a JSON Schema. It ends with what the layer takes, `Values` or token `Ids`, and with at least one sample config,
// under a title that sets it apart. `mila gradcheck` checks each sample. Sizes left out are those of a small model.
table::built_in! {
    "lpe" => embedding::{Lpe, LpeConfig} on Ids { "": {} }
    "embedding" => embedding::{Embedding, EmbeddingConfig} on Ids { "": {} }
    "linear" => linear::{Linear, LinearConfig} on Values {
        "bias": {"outputs": 9},
        "no bias": {"outputs": 3, "bias": false},
    }
    "layer_norm" => norm::{LayerNorm, LayerNormConfig} on Values {
        "": {},
        "no gain or bias": {"gain": false, "bias": false},
    }
    "rms_norm" => norm::{RmsNorm, RmsNormConfig} on Values {
        "": {},
        "no gain": {"gain": false},
    }
    "dropout" => dropout::{Dropout, DropoutConfig} on Values { "": {"rate": 0.3} }
    "activation" => activation::{Activation, ActivationConfig} on Values {
        "gelu": {"function": "gelu"},
        "gelu_tanh": {"function": "gelu_tanh"},
        "relu": {"function": "relu"},
        "relu_squared": {"function": "relu_squared"},
        "silu": {"function": "silu"},
        "sigmoid": {"function": "sigmoid"},
        "tanh": {"function": "tanh"},
        "gated silu": {"function": "silu", "gated": true},
    }
    "sigmoid" => functions::{Sigmoid} on Values { "": {} }
    "tanh" => functions::{Tanh} on Values { "": {} }
    "softmax" => functions::{Softmax} on Values { "": {} }
    "log_softmax" => functions::{LogSoftmax} on Values { "": {} }
    "identity" => reshape::{Identity} on Values { "": {} }
    "flatten" => reshape::{Flatten, FlattenConfig} on Values { "": {} }
    "mlp" => mlp::{Mlp, MlpConfig} on Values {
        "plain": {"hidden": 11},
        "gated": {"hidden": 11, "gated": true, "bias": false},
    }
    "attention" => attention::{Attention, AttentionConfig} on Values {
        "multi-head": {"heads": 2},
        "grouped-query": {"heads": 6, "kv_heads": 2, "head_size": 3},
        "rope": {"heads": 3, "kv_heads": 1, "head_size": 6, "rope": true},
        "qk-norm, rope": {"heads": 2, "head_size": 4, "rope": true, "qk_norm": true},
        "window": {"heads": 2, "window": 3},
        "partial rope, output gate": {"heads": 2, "kv_heads": 1, "head_size": 7, "rope": {"size": 4}, "output_gate": true},
        "qk-norm across heads, output gate": {"heads": 2, "qk_norm": true, "qk_norm_across_heads": true, "output_gate": true},
    }
    "short_conv" => short_conv::{ShortConv, ShortConvConfig} on Values {
        "": {},
        "no bias": {"kernel": 2, "bias": false},
    }
    "gated_delta_net" => delta_net::{GatedDeltaNet, GatedDeltaNetConfig} on Values {
        "": {"heads": 2},
        "grouped": {"heads": 6, "key_heads": 2, "head_size": 3, "key_size": 5},
    }
    "moe" => moe::{Moe, MoeConfig, RouterStats} on Values {
        "top 2": {"experts": 5, "hidden": 3, "balance_loss": 0},
        "balance loss, z-loss": {"experts": 5, "hidden": 3, "balance_loss": 0.7, "z_loss": 0.3},
        "top 1, plain": {"experts": 3, "top_k": 1, "hidden": 5, "gated": false},
        "shared expert": {"experts": 4, "hidden": 3, "shared_hidden": 5, "normalize": false},
    }
}

/// Writes `forward` and `decode_at` as calls of `run`, for a layer that overrides `run`.
macro_rules! through_run {
    () => {
        fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
            self.run(input, None, output, None)
        }

        fn decode_at(
            &mut self,
            input: &Tensor,
            output: &mut Tensor,
            position: &mut Position<'_>,
        ) -> Result<()> {
            self.run(input, None, output, Some(position))
        }
    };
}
pub(crate) use through_run;

/// Writes `decode_at` as a call of `forward`, for a layer that treats each token alone.
macro_rules! positionless {
    () => {
        fn decode_at(
            &mut self,
            input: &Tensor,
            output: &mut Tensor,
            _: &mut mila_core::Position<'_>,
        ) -> Result<()> {
            self.forward(input, output)
        }
    };
}
use positionless;
