//! An adapter's `adapter_config.json`. A setting that changes the arithmetic is either honoured or refused by name.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::Value;

use crate::formats::families::shared::settings::{LARGEST, Settings};
use crate::formats::folder::ADAPTER_CONFIG;
use crate::io::files;

/// The keys that are read here, or that bear only on which tensors were trained, or on how they started. Any other key
/// must be off.
const KNOWN: &str = "peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora \
    rank_pattern alpha_pattern init_lora_weights modules_to_save ensure_weight_tying auto_mapping peft_version \
    inference_mode target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out bias eva_config \
    megatron_core qalora_group_size runtime_config merge_weights";

/// The ways to start an adapter that leave the base model as it is.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "orthogonal", "eva"];

/// A value for all modules, and others for those whose names match a pattern. The first pattern wins.
struct ByModule<T> {
    usual: T,
    patterns: Vec<(Regex, T)>,
}

impl<T: Copy> ByModule<T> {
    fn read(
        settings: &Settings,
        [usual, patterns]: [&str; 2],
        read: impl Fn(&Settings, &str) -> Result<T>,
    ) -> Result<Self> {
        let mut own = Self { usual: read(settings, usual)?, patterns: Vec::new() };
        let Some(section) = settings.section(patterns)? else { return Ok(own) };
        for (pattern, _) in section.values() {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex
                .map_err(|_| section.refuse(pattern, "mila can't read that key as a regular expression"))?;
            own.patterns.push((regex, read(&section, pattern)?));
        }
        Ok(own)
    }

    fn of(&self, module: &str) -> T {
        self.patterns
            .iter()
            .find(|pattern| pattern.0.is_match(module))
            .map_or(self.usual, |pattern| pattern.1)
    }
}

pub(super) struct Adapter {
    pub base: String,
    pub revision: Option<String>,
    pub dropout: f64,
    ranks: ByModule<usize>,
    alphas: ByModule<f64>,
    is_rank_stabilized: bool,
    /// The modules of which PEFT trained a copy.
    copied: Vec<String>,
    /// Whether such a copy of a tied embedding serves the head too.
    pub keeps_tie: bool,
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(items) => items.is_empty(),
        _ => value.is_null() || value == false,
    }
}

impl Adapter {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(ADAPTER_CONFIG);
        Self::of(&files::read_json(&path)?).with_context(|| path.display().to_string())
    }

    fn of(config: &Value) -> Result<Self> {
        const MERGE: &str = "merge the adapter into its base with PEFT's `merge_and_unload`";
        let mut settings = Settings::new(config)?;
        settings.fill_in(&serde_json::json!({ "r": 8, "lora_alpha": 8 }));
        settings.require("peft_type", settings.text("peft_type")? == "LORA", "mila reads LORA")?;
        let is_causal = settings.get("task_type").is_none_or(|task| task == "CAUSAL_LM");
        settings.require("task_type", is_causal, "mila runs CAUSAL_LM")?;
        let is_plain = |start: &Value| start.is_boolean() || PLAIN_STARTS.iter().any(|name| start == name);
        let reason = format!("that changes the base model's weights too; {MERGE}");
        settings.require(
            "init_lora_weights",
            settings.get("init_lora_weights").is_none_or(is_plain),
            &reason,
        )?;
        for (key, value) in settings.values() {
            // Unsloth adds notes of its own.
            let is_known = KNOWN.split_whitespace().any(|known| known == key) || key.starts_with("unsloth");
            settings.require(key, is_known || is_off(value), &format!("mila lacks that; {MERGE}"))?;
        }
        let base = settings.get("base_model_name_or_path").and_then(Value::as_str).unwrap_or_default();
        ensure!(
            !base.is_empty(),
            "it names no base model; set `base_model_name_or_path` to its folder or its hub name"
        );
        let copied = settings.get("modules_to_save").and_then(Value::as_array).into_iter().flatten();
        Ok(Self {
            base: base.into(),
            revision: settings.get("revision").and_then(Value::as_str).map(String::from),
            dropout: settings.rate("lora_dropout")?,
            ranks: ByModule::read(&settings, ["r", "rank_pattern"], |from, key| from.size(key, LARGEST))?,
            alphas: ByModule::read(&settings, ["lora_alpha", "alpha_pattern"], Settings::positive)?,
            is_rank_stabilized: settings.flag("use_rslora")?,
            copied: copied.filter_map(Value::as_str).map(String::from).collect(),
            keeps_tie: settings.flag("ensure_weight_tying")?,
        })
    }

    /// The rank of a module's adapter, and our `alpha` for it. rsLoRA divides by the root of the rank, and we by the rank.
    pub fn rank_and_alpha(&self, module: &str) -> (usize, f64) {
        let rank = self.ranks.of(module);
        (rank, self.alphas.of(module) * if self.is_rank_stabilized { (rank as f64).sqrt() } else { 1.0 })
    }

    /// Whether the tensor `name` belongs to a copy of its module.
    pub fn is_copy(&self, name: &str) -> bool {
        self.copied.iter().any(|module| name.trim_end_matches(".weight").ends_with(module))
    }
}
