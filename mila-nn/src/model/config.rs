//! The `model` section of a config.

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::BlockConfig;
use crate::json::{self, Fault, is_unset, switch, typed};
use crate::{Init, LayerConfig, LoraConfig, QuantizationProfile, Site, limits};

/// The architecture of a [`Model`](crate::Model). The default is a small GPT-2.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The number of token ids. Left at 0, training takes it from the tokenizer or the data.
    #[serde(skip_serializing_if = "is_unset")]
    pub vocab: usize,
    /// The longest sequence. Left at 0, training uses its own sequence length.
    #[serde(skip_serializing_if = "is_unset")]
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// Whether linear layers and LayerNorms have biases, unless they say otherwise. The head has none.
    pub bias: bool,
    /// The dropout on the embeddings and, unless a block says otherwise, on each branch's output.
    pub dropout: f64,
    /// The layer that turns token ids into vectors.
    #[serde(deserialize_with = "embedding")]
    #[schemars(schema_with = "crate::schema::embedding")]
    pub embedding: LayerConfig,
    /// What the embeddings are multiplied by.
    pub embedding_scale: f64,
    /// The settings of every block, but for the overrides. The final norm is of the same kind as its norm.
    pub block: BlockConfig,
    /// Changes to some of the blocks, applied in order.
    pub overrides: Vec<BlockOverride>,
    /// The output layer, which turns hidden states into logits.
    pub head: HeadConfig,
    /// How matrices are initialised, unless they say otherwise.
    pub init: ModelInit,
    /// The number formats of its matmuls and its weights.
    #[serde(skip_serializing_if = "QuantizationProfile::is_empty")]
    pub quantization: QuantizationProfile,
    /// Low-rank adapters, which are then all that trains. In JSON, `true` takes the defaults.
    #[serde(deserialize_with = "switch", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "crate::schema::switch::<LoraConfig>")]
    pub lora: Option<LoraConfig>,
}

fn embedding<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LayerConfig, D::Error> {
    typed(deserializer, "lpe")
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self {
            vocab: 0,
            context: 0,
            width: 128,
            layers: 4,
            bias: true,
            dropout: 0.0,
            embedding: LayerConfig::plain("lpe"),
            embedding_scale: 1.0,
            block: BlockConfig::default(),
            overrides: Vec::new(),
            head: HeadConfig::default(),
            init: ModelInit::default(),
            quantization: QuantizationProfile::default(),
            lora: None,
        }
    }
}

/// The settings of a model's head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HeadConfig {
    /// Whether its weight is the token table.
    pub tied: bool,
    /// What the logits are multiplied by.
    pub scale: f64,
    /// A bound on the logits: each `z`, once scaled, becomes `soft_cap * tanh(z / soft_cap)`.
    pub soft_cap: Option<f64>,
    /// How an untied weight is initialised.
    pub init: Option<Init>,
}

impl Default for HeadConfig {
    fn default() -> Self {
        Self { tied: true, scale: 1.0, soft_cap: None, init: None }
    }
}

/// How a model's matrices are initialised: normal, around zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelInit {
    /// The standard deviation.
    pub std: f64,
    /// Whether it is divided by `sqrt(2 * layers)` for matrices that write to the residual stream.
    pub scale_residual: bool,
    /// Whether those matrices, and an untied head, start at zero instead.
    pub zero_outputs: bool,
}

impl Default for ModelInit {
    fn default() -> Self {
        Self { std: 0.02, scale_residual: true, zero_outputs: false }
    }
}

/// A change to some blocks. In JSON, the block's keys stand beside `layers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockOverride {
    /// The blocks to change.
    pub layers: BlockChoice,

    #[serde(flatten)]
    block: Map<String, Value>,
}

impl BlockOverride {
    /// Lays `block` over the chosen blocks' settings, key by key. It is a whole [`BlockConfig`], or any value whose
    /// JSON has some of those keys. A part that names another `"type"` replaces the old one whole.
    pub fn new(layers: BlockChoice, block: &impl Serialize) -> Result<Self> {
        let block =
            json::parse(&serde_json::to_value(block)?).context("a block's settings must be an object")?;
        Ok(Self { layers, block })
    }
}

/// A choice of blocks, counted from 0.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum BlockChoice {
    /// The blocks with these numbers.
    List(Vec<usize>),
    /// The blocks `from`, `from + every`, and so on.
    Every {
        /// The distance between chosen blocks.
        every: usize,
        /// The first block. In JSON the default is `every - 1`, so that "every second" starts with the second.
        from: usize,
    },
}

impl<'de> Deserialize<'de> for BlockChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a list of layers, or {\"every\": N}")]
        struct Every {
            every: usize,
            from: Option<usize>,
        }
        let layers = match Value::deserialize(deserializer)? {
            list @ Value::Array(_) => json::parse(&list).map(Self::List),
            other => json::parse(&other).map(|Every { every, from }| Self::Every {
                every,
                from: from.unwrap_or(every.saturating_sub(1)),
            }),
        };
        layers.map_err(D::Error::custom)
    }
}

impl BlockChoice {
    fn contains(&self, layer: usize) -> bool {
        match *self {
            Self::List(ref layers) => layers.contains(&layer),
            Self::Every { every, from } => layer >= from && (layer - from).is_multiple_of(every),
        }
    }
}

impl ModelConfig {
    /// Reads the JSON of a `model` section.
    pub fn from_json(json: &str) -> Result<Self> {
        Ok(json::parse(&json::from_text(json)?)?)
    }

    /// Each block's settings, with the overrides and the model's dropout applied.
    pub fn blocks(&self) -> Result<Vec<BlockConfig>> {
        const MOST_LAYERS: usize = 4096;
        let layers = self.layers;
        ensure!(layers <= MOST_LAYERS, "`layers` must be at most {MOST_LAYERS}, got {layers}");
        let mut blocks =
            vec![
                BlockConfig { dropout: self.block.dropout.or(Some(self.dropout)), ..self.block.clone() };
                layers
            ];
        for (index, change) in self.overrides.iter().enumerate() {
            let key = format!("model.overrides[{index}]");
            match &change.layers {
                BlockChoice::List(list) => {
                    if let Some(layer) = list.iter().find(|&&layer| layer >= layers) {
                        bail!("`{key}.layers`: there is no layer {layer}; the {layers} layers count from 0");
                    }
                }
                BlockChoice::Every { every, .. } => {
                    limits::sizes(&[(&format!("{key}.layers.every"), *every)])?
                }
            }
            let apply = |block: &BlockConfig| -> Result<BlockConfig> {
                let mut merged = serde_json::to_value(block)?;
                json::merge(&mut merged, &change.block.clone().into());
                Ok(json::parse(&merged).map_err(|fault| Fault::within(&key, &fault.to_string()))?)
            };
            if !(0..layers).any(|layer| change.layers.contains(layer)) {
                // It changes nothing, but a misspelt key must still be found.
                apply(&self.block)?;
            }
            for (layer, block) in blocks.iter_mut().enumerate() {
                if change.layers.contains(layer) {
                    *block = apply(block)?;
                }
            }
        }
        ensure!(
            blocks.iter().all(|block| [0, self.width].contains(&block.width)),
            "every block has the model's width; leave a block's `width` out, and set `model.width`"
        );
        Ok(blocks)
    }

    /// Checks the model-wide numbers, and gives what the model's components inherit.
    pub(crate) fn site(&self) -> Result<Site> {
        let Self { vocab, context, width, bias, .. } = *self;
        limits::sizes(&[("vocab", vocab), ("context", context), ("width", width)])?;
        limits::non_negative(&[("init.std", self.init.std)])?;
        limits::positive(&[("embedding_scale", self.embedding_scale), ("head.scale", self.head.scale)])?;
        // Both it and its reciprocal must be ordinary f32 numbers.
        if let Some(cap) = self.head.soft_cap {
            ensure!(
                (1e-6..=1e6).contains(&cap),
                "`head.soft_cap` must be from 1e-6 to 1e6, or null for none, got {cap}"
            );
        }
        let depth = if self.init.scale_residual { (2.0 * self.layers.max(1) as f64).sqrt() } else { 1.0 };
        let init = Init::Normal { std: self.init.std };
        let output_init =
            if self.init.zero_outputs { Init::ZEROS } else { Init::Normal { std: self.init.std / depth } };
        Ok(Site { width, vocab, context, bias: Some(bias), init: Some(init), output_init: Some(output_init) })
    }

    /// The same architecture at a size that a gradient check can cover: one block of each kind, and at least two.
    pub(crate) fn shrunk(&self) -> Result<Self> {
        let mut kinds = Vec::new();
        for block in self.blocks()? {
            let block = block.shrunk()?;
            if !kinds.contains(&block) {
                kinds.push(block);
            }
        }
        if kinds.len() == 1 && self.layers > 1 {
            kinds.push(kinds[0].clone());
        }
        let whole = |(layer, block)| BlockOverride::new(BlockChoice::List(vec![layer]), block);
        Ok(Self {
            vocab: 11,
            context: 7,
            width: 6,
            layers: kinds.len(),
            embedding: self.embedding.shrunk()?,
            block: self.block.shrunk()?,
            overrides: kinds.iter().enumerate().map(whole).collect::<Result<_>>()?,
            // Rounding is flat almost everywhere, so finite differences would not find its straight-through gradient.
            quantization: QuantizationProfile::default(),
            lora: self.lora.as_ref().map(LoraConfig::shrunk),
            ..self.clone()
        })
    }
}
