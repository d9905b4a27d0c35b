//! Every component's forward pass, straight from its definition: one sequence at a time, in f64.

use std::collections::HashMap;
use std::f64::consts::{PI, SQRT_2};

use mila::nn::{Depth, ModelConfig};
use mila::prelude::*;
use ndarray::{Array1, Array2, ArrayD, ArrayView1, ArrayView2, Axis, s};
use serde_json::{Value, json};

/// `[sequence, width]`. Ids are a single column.
pub type Rows = Array2<f64>;

/// A module's parameters, by name.
pub struct Reference(HashMap<String, ArrayD<f64>>);

fn number(value: &Value, default: f64) -> f64 {
    value.as_f64().unwrap_or(default)
}

fn size(value: &Value, default: usize) -> usize {
    value.as_u64().map_or(default, |size| size as usize)
}

fn is_on(section: &Value) -> bool {
    section == true || section.is_object()
}

pub fn softmax(logits: ArrayView1<f64>) -> Array1<f64> {
    let weights = logits.mapv(f64::exp);
    &weights / weights.sum()
}

fn function(name: &str, x: f64) -> f64 {
    match name {
        "gelu" => x * (1.0 + libm::erf(x / SQRT_2)) / 2.0,
        "gelu_tanh" => x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
        "relu" => x.max(0.0),
        "relu_squared" => x.max(0.0).powi(2),
        "silu" => x / (1.0 + (-x).exp()),
        "sigmoid" => 1.0 / (1.0 + (-x).exp()),
        "tanh" => x.tanh(),
        _ => panic!("no reference for {name}"),
    }
}

fn activate(name: &Value, gated: bool, x: &Rows) -> Rows {
    let name = name.as_str().unwrap_or(if gated { "silu" } else { "gelu" });
    let half = x.ncols() / 2;
    let all = x.mapv(|x| function(name, x));
    if gated { &all.slice(s![.., ..half]) * &x.slice(s![.., half..]) } else { all }
}

fn rotate(rope: &Value, head: &Rows) -> Rows {
    let half = head.ncols() / 2;
    let scaling = &rope["scaling"];
    let frequency = |pair: usize| {
        let plain = number(&rope["theta"], 10_000.0).powf(-(pair as f64) / half as f64);
        let [factor, low, high, context] =
            ["factor", "low_freq_factor", "high_freq_factor", "original_context"]
                .map(|key| number(&scaling[key], 1.0));
        let wavelength = 2.0 * PI / plain;
        if scaling["type"] != "llama3" || wavelength > context / low {
            plain / factor
        } else if wavelength < context / high {
            plain
        } else {
            let smooth = (context / wavelength - low) / (high - low);
            (1.0 - smooth) * plain / factor + smooth * plain
        }
    };
    Rows::from_shape_fn(head.dim(), |(t, i)| {
        let (sin, cos) = (t as f64 * frequency(i % half)).sin_cos();
        head[[t, i]] * cos + if i < half { -head[[t, i + half]] } else { head[[t, i - half]] } * sin
    })
}

/// The `count` likeliest, best first.
pub fn top(probabilities: &Array1<f64>, count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..probabilities.len()).collect();
    order.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
    order[..count].to_vec()
}

impl Reference {
    pub fn of(module: &dyn Module) -> Self {
        let read = |(name, parameter): (String, mila::nn::Parameter)| {
            (format!(".{name}"), parameter.to_tensor().unwrap().to_array().unwrap())
        };
        Self(module.named_parameters(Depth::All).into_iter().map(read).collect())
    }

    fn matrix(&self, name: &str) -> Option<ArrayView2<'_, f64>> {
        self.0.get(name).map(|matrix| matrix.view().into_dimensionality().unwrap())
    }

    /// The vector of that name, or `width` times `absent`.
    fn vector(&self, name: &str, width: usize, absent: f64) -> Array1<f64> {
        self.0.get(name).map_or(Array1::from_elem(width, absent), |vector| vector.iter().copied().collect())
    }

    /// The output of the module at `path`, which is `""` for the root and `.name` below it.
    pub fn layer(&self, path: &str, config: &Value, x: &Rows) -> Rows {
        match config["type"].as_str().unwrap() {
            "embedding" => self.look_up(&format!("{path}.weight"), x),
            "lpe" => {
                let positions = self.matrix(&format!("{path}.wpe")).unwrap();
                self.look_up(&format!("{path}.wte"), x) + positions.slice(s![..x.nrows(), ..])
            }
            "linear" => self.linear(path, x),
            "identity" | "flatten" => x.clone(),
            "sigmoid" | "tanh" => activate(&config["type"], false, x),
            "softmax" => x.exp() / x.exp().sum_axis(Axis(1)).insert_axis(Axis(1)),
            "log_softmax" => x - x.exp().sum_axis(Axis(1)).ln().insert_axis(Axis(1)),
            "layer_norm" => {
                self.rms(path, config, &(x - &x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1))))
            }
            "rms_norm" => self.rms(path, config, x),
            "activation" => activate(&config["function"], config["gated"] == true, x),
            "mlp" => self.mlp(path, &config["activation"], config["gated"] == true, x),
            "attention" => self.attention(path, config, x),
            "moe" => self.moe(path, config, x),
            "model" => self.model(config, x),
            kind => panic!("`{kind}` has no reference; add its formula to `Reference::layer`"),
        }
    }

    fn look_up(&self, table: &str, ids: &Rows) -> Rows {
        self.matrix(table).unwrap().select(Axis(0), &ids.iter().map(|&id| id as usize).collect::<Vec<_>>())
    }

    pub fn linear(&self, path: &str, x: &Rows) -> Rows {
        let weight = self.matrix(&format!("{path}.weight")).unwrap();
        x.dot(&weight.t()) + self.vector(&format!("{path}.bias"), weight.nrows(), 0.0)
    }

    fn rms(&self, path: &str, config: &Value, x: &Rows) -> Rows {
        let spread = (x.pow2().mean_axis(Axis(1)).unwrap() + number(&config["epsilon"], 1e-5)).sqrt();
        x / &spread.insert_axis(Axis(1)) * self.vector(&format!("{path}.weight"), x.ncols(), 1.0)
            + self.vector(&format!("{path}.bias"), x.ncols(), 0.0)
    }

    fn mlp(&self, path: &str, activation: &Value, gated: bool, x: &Rows) -> Rows {
        let hidden = activate(activation, gated, &self.linear(&format!("{path}.up"), x));
        self.linear(&format!("{path}.down"), &hidden)
    }

    fn attention(&self, path: &str, config: &Value, x: &Rows) -> Rows {
        let heads = size(&config["heads"], 4);
        let kv_heads = size(&config["kv_heads"], heads);
        let width = size(&config["head_size"], x.ncols() / heads);
        let window = size(&config["window"], x.nrows());
        let qkv = self.linear(&format!("{path}.qkv"), x);
        let scale = number(&config["scale"], 1.0 / (width as f64).sqrt());
        let head = |index: usize| qkv.slice(s![.., index * width..(index + 1) * width]).to_owned();
        let prepare = |norm: &str, mut head: Rows| {
            if is_on(&config["qk_norm"]) {
                head = self.rms(&format!("{path}.{norm}"), &config["qk_norm"], &head);
            }
            if is_on(&config["rope"]) { rotate(&config["rope"], &head) } else { head }
        };
        let mut mixed = Rows::zeros((x.nrows(), heads * width));
        for h in 0..heads {
            let shared = heads + h * kv_heads / heads;
            let mut scores = prepare("q_norm", head(h)).dot(&prepare("k_norm", head(shared)).t()) * scale;
            for ((t, key), score) in scores.indexed_iter_mut() {
                *score = if key <= t && t - key < window { score.exp() } else { 0.0 };
            }
            let weights = &scores / &scores.sum_axis(Axis(1)).insert_axis(Axis(1));
            mixed
                .slice_mut(s![.., h * width..(h + 1) * width])
                .assign(&weights.dot(&head(shared + kv_heads)));
        }
        self.linear(&format!("{path}.out"), &mixed)
    }

    /// Runs every expert on every token, and keeps those that were chosen.
    fn moe(&self, path: &str, config: &Value, x: &Rows) -> Rows {
        let top_k = size(&config["top_k"], 2);
        let gated = config["gated"] != false;
        let logits = self.linear(&format!("{path}.router"), x);
        let mut gates = Rows::zeros(logits.dim());
        for (logits, mut gates) in logits.rows().into_iter().zip(gates.rows_mut()) {
            let probabilities = softmax(logits);
            for expert in top(&probabilities, top_k) {
                gates[expert] = probabilities[expert];
            }
            if config["normalize"].as_bool().unwrap_or(top_k > 1) {
                gates /= gates.sum();
            }
        }
        let mut output = match config["shared_hidden"] {
            Value::Null => Rows::zeros(x.dim()),
            _ => self.mlp(&format!("{path}.shared"), &config["activation"], gated, x),
        };
        for (expert, gate) in gates.columns().into_iter().enumerate() {
            let [up, down]: [ArrayView2<f64>; 2] = ["up", "down"]
                .map(|name| self.0[&format!("{path}.experts.{name}")].slice(s![expert, .., ..]));
            let result = activate(&config["activation"], gated, &x.dot(&up.t())).dot(&down.t());
            output += &(result * gate.insert_axis(Axis(1)));
        }
        output
    }

    fn model(&self, config: &Value, ids: &Rows) -> Rows {
        let mut config = config.clone();
        config.as_object_mut().unwrap().remove("type");
        let config = ModelConfig::from_json(&config.to_string()).unwrap();
        let mut x = self.layer(".embedding", &json!(config.embedding), ids) * config.embedding_scale;
        for (index, block) in config.blocks().unwrap().iter().enumerate() {
            for (name, branch) in [("attention", &block.attention), ("mlp", &block.mlp)] {
                if let Some(branch) = branch {
                    let path = format!(".blocks.{index}.{name}");
                    let normed = self.layer(&format!("{path}_norm"), &json!(block.norm), &x);
                    x = x + self.layer(&path, &json!(branch), &normed) * block.residual_scale;
                }
            }
        }
        let tied = || self.matrix(".embedding.wte").or(self.matrix(".embedding.weight"));
        let head = if config.head.tied { tied() } else { self.matrix(".head.weight") };
        let logits =
            self.layer(".norm", &json!(config.block.norm), &x).dot(&head.unwrap().t()) * config.head.scale;
        logits.mapv(|logit| config.head.soft_cap.map_or(logit, |cap| cap * (logit / cap).tanh()))
    }
}
