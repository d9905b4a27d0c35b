//! The built-in components, each beside its config.

mod activation;
mod attention;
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

pub use activation::{Activation, ActivationConfig};
pub use attention::{Attention, AttentionConfig};
pub use dropout::{Dropout, DropoutConfig};
pub use embedding::{Embedding, EmbeddingConfig, Lpe, LpeConfig};
pub use functions::{LogSoftmax, NoSettings, Sigmoid, Softmax, Tanh};
pub use linear::{Linear, LinearConfig};
pub(crate) use linear::{trained_form, unfrozen_grad, weights_for};
pub use loss::{CrossEntropyLoss, Loss, MseLoss};
pub use mlp::{Mlp, MlpConfig};
pub use moe::{Moe, MoeConfig, RouterStats};
pub use norm::{LayerNorm, LayerNormConfig, RmsNorm, RmsNormConfig};
pub use reshape::{Flatten, FlattenConfig, Identity};
pub use rope::{RopeConfig, RopeScaling};
pub use sequential::Sequential;

/// `forward` and `decode_at` for a layer that overrides `run`, in which they are one body.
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

/// `decode_at` for a layer that treats each token alone.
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
