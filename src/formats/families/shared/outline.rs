//! What an architecture computes at inference, as a flat list with every default written out.

use anyhow::Result;
use mila_nn::{
    AttentionConfig, GatedDeltaNetConfig, LayerConfig, LayerNormConfig, MlpConfig, ModelConfig, MoeConfig,
    RmsNormConfig, ShortConvConfig,
};
use serde_json::{Value, json};

/// One JSON object for the model's own settings, and then one for each block. Their keys are dotted paths in the `model`
/// section, such as `block.attention.heads`.
pub(crate) struct Outline(Vec<Value>);

/// Puts the layer's type and its settings under `prefix`.
fn add(to: &mut Value, prefix: &str, layer: Option<&LayerConfig>, config: &ModelConfig) -> Result<()> {
    to[format!("{prefix}.type")] = layer.map(LayerConfig::kind).into();
    let Some(layer) = layer else { return Ok(()) };
    for (key, value) in settings(layer, config)?.as_object().into_iter().flatten() {
        to[format!("{prefix}.{key}")] = value.clone();
    }
    Ok(())
}

/// The settings of a layer that change its output. One that is missing here would be lost by an export, in silence.
fn settings(layer: &LayerConfig, model: &ModelConfig) -> Result<Value> {
    let bias = |own: Option<bool>| own.unwrap_or(model.bias);
    Ok(match layer.kind() {
        "layer_norm" => {
            let norm: LayerNormConfig = layer.settings()?;
            json!({ "epsilon": norm.epsilon, "gain": norm.gain, "bias": bias(norm.bias) })
        }
        "rms_norm" => {
            let norm: RmsNormConfig = layer.settings()?;
            json!({ "epsilon": norm.epsilon, "gain": norm.gain })
        }
        "attention" => {
            let mut config: AttentionConfig = layer.settings()?;
            config.width = model.width;
            let spec = config.spec()?;
            if let Some(rope) = &mut config.rope {
                rope.size = rope.size.filter(|&size| size != spec.head_size);
            }
            let norm = config.qk_norm.as_ref();
            json!({
                "heads": spec.heads, "kv_heads": spec.kv_heads, "head_size": spec.head_size, "scale": spec.scale,
                "window": spec.window.filter(|&window| window < model.context), "rope": config.rope,
                "qk_norm": norm.map(|norm| json!({ "epsilon": norm.epsilon })),
                "qk_norm_across_heads": config.qk_norm_across_heads, "output_gate": config.output_gate,
                "bias": bias(config.bias), "output_bias": bias(config.output_bias.or(config.bias)),
            })
        }
        "short_conv" => {
            let conv: ShortConvConfig = layer.settings()?;
            json!({ "kernel": conv.kernel, "bias": bias(conv.bias) })
        }
        "gated_delta_net" => {
            let config = layer.settings::<GatedDeltaNetConfig>()?.with_width(model.width);
            let spec = config.spec()?;
            json!({
                "heads": spec.value_heads, "key_heads": spec.key_heads, "head_size": spec.value_size,
                "key_size": spec.key_size, "kernel": config.kernel, "epsilon": config.epsilon,
            })
        }
        "mlp" => {
            let mut mlp: MlpConfig = layer.settings()?;
            mlp.width = model.width;
            json!({ "hidden": mlp.hidden_width(), "activation": mlp.function(), "gated": mlp.gated, "bias": bias(mlp.bias) })
        }
        "moe" => {
            let mut moe: MoeConfig = layer.settings()?;
            moe.width = model.width;
            json!({
                "hidden": moe.expert().hidden_width(), "activation": moe.expert().function(), "gated": moe.gated,
                "experts": moe.experts, "top_k": moe.top_k, "normalize": moe.normalize.unwrap_or(moe.top_k > 1),
                "shared_hidden": moe.shared_hidden,
            })
        }
        _ => Value::Null,
    })
}

/// How one outline differs from another.
#[derive(Default)]
pub(crate) struct Comparison {
    /// Each key that differs, once.
    pub differences: Vec<Difference>,
    /// How many biases and gains only the other outline has. An export fills them with zeros and ones.
    pub fills: usize,
}

pub(crate) struct Difference {
    pub key: String,
    /// A clause for an error message, with both values.
    pub message: String,
}

impl Outline {
    pub fn of(config: &ModelConfig) -> Result<Self> {
        let mut own = json!({ "embedding_scale": config.embedding_scale, "head.scale": config.head.scale });
        own["head.soft_cap"] = config.head.soft_cap.into();
        add(&mut own, "embedding", Some(&config.embedding), config)?;
        // The final norm.
        add(&mut own, "block.norm", Some(&config.block.norm), config)?;
        let mut parts = vec![own];
        for block in config.blocks()? {
            let mut part = json!({
                "block.residual_scale": block.residual_scale,
                "block.norm_placement": block.norm_placement,
                "block.parallel": block.parallel,
            });
            add(&mut part, "block.norm", Some(&block.norm), config)?;
            add(&mut part, "block.attention", block.attention.as_ref(), config)?;
            add(&mut part, "block.mlp", block.mlp.as_ref(), config)?;
            parts.push(part);
        }
        Ok(Self(parts))
    }

    /// The outline of only those blocks whose `branch`, `attention` or `mlp`, is of type `kind`.
    pub fn only(&self, branch: &str, kind: &str) -> Self {
        let key = format!("block.{branch}.type");
        let blocks = self.0[1..].iter().filter(|block| block[&key] == kind);
        Self(self.0[..1].iter().chain(blocks).cloned().collect())
    }

    /// The value of `key` in each block.
    pub fn each(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.0[1..].iter().map(move |block| &block[key])
    }

    /// The value of `key` in the first block that has one.
    pub fn first(&self, key: &str) -> Option<&Value> {
        self.each(key).find(|value| !value.is_null())
    }

    pub fn first_or(&self, key: &str, otherwise: impl Into<Value>) -> Value {
        self.first(key).cloned().unwrap_or_else(|| otherwise.into())
    }

    /// Whether `key` is true in any block.
    pub fn any(&self, key: &str) -> bool {
        self.each(key).any(|value| value == true)
    }

    pub fn compare(&self, other: &Self) -> Comparison {
        let mut found = Comparison::default();
        for (index, (part, theirs)) in self.0.iter().zip(&other.0).enumerate() {
            for (key, ours) in part.as_object().into_iter().flatten() {
                // A key that the other lacks belongs to a layer of another type, and the type is reported.
                let Some(theirs) = theirs.get(key) else { continue };
                let near =
                    ours.as_f64().zip(theirs.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= 1e-12 * a.abs());
                if (key.ends_with("bias") || key.ends_with("gain")) && ours == false && theirs == true {
                    found.fills += 1;
                } else if ours != theirs && !near && found.differences.iter().all(|known| known.key != *key) {
                    let place = if index > 1 { format!(" in layer {}", index - 1) } else { String::new() };
                    let message = format!("`model.{key}` is {ours}{place}, not {theirs}");
                    found.differences.push(Difference { key: key.clone(), message });
                }
            }
        }
        found
    }
}
