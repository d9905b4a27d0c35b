//! Every component's forward pass, straight from its definition: one sequence at a time, in f64.

use std::collections::HashMap;
use std::f64::consts::{PI, SQRT_2};

use mila::nn::{Depth, ModelConfig, NormPlacement};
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
    let half = size(&rope["size"], head.ncols()) / 2;
    let scaling = &rope["scaling"];
    let frequency = |pair: usize| {
        let plain = number(&rope["theta"], 10_000.0).powf(-(pair as f64) / half as f64);
        let [factor, low, high, context] =
            ["factor", "low_freq_factor", "high_freq_factor", "original_context"]
                .map(|key| number(&scaling[key], 1.0));
        let wavelength = 2.0 * PI / plain;
        if scaling["type"] == "per_pair" {
            plain / number(&scaling["factors"][pair], f64::NAN)
        } else if scaling["type"] != "llama3" || wavelength > context / low {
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
        if i >= 2 * half {
            return head[[t, i]];
        }
        let partner = if i < half { -head[[t, i + half]] } else { head[[t, i - half]] };
        (head[[t, i]] * cos + partner * sin) * number(&scaling["magnitude"], 1.0)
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
            "short_conv" => self.short_conv(path, x),
            "gated_delta_net" => self.delta_net(path, config, x),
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
        let scale = number(&config["scale"], 1.0 / (width as f64).sqrt());
        let projected = self.linear(&format!("{path}.qkv"), x);
        let is_gate = |column: usize| {
            config["output_gate"] == true && column < 2 * heads * width && column / width % 2 == 1
        };
        let (gates, others): (Vec<_>, Vec<_>) = (0..projected.ncols()).partition(|&column| is_gate(column));
        let mut qkv = projected.select(Axis(1), &others);
        for (norm, first, count) in [("q_norm", 0, heads), ("k_norm", heads, kv_heads)] {
            let together = if config["qk_norm_across_heads"] == true { count } else { 1 };
            for head in (first..first + count).step_by(together).filter(|_| is_on(&config["qk_norm"])) {
                let columns = s![.., head * width..(head + together) * width];
                let normed =
                    self.rms(&format!("{path}.{norm}"), &config["qk_norm"], &qkv.slice(columns).to_owned());
                qkv.slice_mut(columns).assign(&normed);
            }
        }
        let head = |index: usize| qkv.slice(s![.., index * width..(index + 1) * width]).to_owned();
        let rotated = |index: usize| {
            if is_on(&config["rope"]) { rotate(&config["rope"], &head(index)) } else { head(index) }
        };
        let mut mixed = Rows::zeros((x.nrows(), heads * width));
        for h in 0..heads {
            let shared = heads + h * kv_heads / heads;
            let mut scores = rotated(h).dot(&rotated(shared).t()) * scale;
            for ((t, key), score) in scores.indexed_iter_mut() {
                *score = if key <= t && t - key < window { score.exp() } else { 0.0 };
            }
            let weights = &scores / &scores.sum_axis(Axis(1)).insert_axis(Axis(1));
            mixed
                .slice_mut(s![.., h * width..(h + 1) * width])
                .assign(&weights.dot(&head(shared + kv_heads)));
        }
        if !gates.is_empty() {
            mixed *= &projected.select(Axis(1), &gates).mapv(|gate| function("sigmoid", gate));
        }
        self.linear(&format!("{path}.out"), &mixed)
    }

    fn convolve(&self, path: &str, x: ArrayView2<f64>) -> Rows {
        let weight = self.matrix(&format!("{path}.conv.weight")).unwrap();
        let last = weight.nrows() - 1;
        let sum = |(t, c): (usize, usize)| {
            (0..=last.min(t)).map(|lag| weight[[last - lag, c]] * x[[t - lag, c]]).sum()
        };
        Rows::from_shape_fn(x.dim(), sum) + self.vector(&format!("{path}.conv.bias"), x.ncols(), 0.0)
    }

    fn short_conv(&self, path: &str, x: &Rows) -> Rows {
        let projected = self.linear(&format!("{path}.in_proj"), x);
        let [b, c, signal] =
            [0, 1, 2].map(|part| projected.slice(s![.., part * x.ncols()..(part + 1) * x.ncols()]));
        self.linear(&format!("{path}.out_proj"), &(self.convolve(path, (&b * &signal).view()) * c))
    }

    /// The plain recurrence, a token at a time.
    fn delta_net(&self, path: &str, config: &Value, x: &Rows) -> Rows {
        let heads = size(&config["heads"], 4);
        let key_heads = size(&config["key_heads"], heads);
        let width = size(&config["head_size"], x.ncols() / heads);
        let key_size = size(&config["key_size"], width);
        let projected = self.linear(&format!("{path}.in_proj"), x);
        let (qkv, rest) = projected.view().split_at(Axis(1), 2 * key_heads * key_size + heads * width);
        let (z, gates) = rest.split_at(Axis(1), heads * width);
        let qkv = self.convolve(path, qkv).mapv(|sum| function("silu", sum));
        let [a_log, dt_bias] =
            ["a_log", "dt_bias"].map(|name| self.vector(&format!("{path}.{name}"), heads, f64::NAN));
        let mut mixed = Rows::zeros(z.dim());
        for h in 0..heads {
            let mut state = Rows::zeros((key_size, width));
            let mut recalled = Rows::zeros((x.nrows(), width));
            for (t, row) in qkv.rows().into_iter().enumerate() {
                let [query, key] = [0, key_heads].map(|first| {
                    let raw = row
                        .slice(s![(first + h * key_heads / heads) * key_size..])
                        .slice_move(s![..key_size]);
                    &raw / (raw.dot(&raw) + 1e-6).sqrt()
                });
                let value = row.slice(s![2 * key_heads * key_size + h * width..]).slice_move(s![..width]);
                state *= (-a_log[h].exp() * (gates[[t, heads + h]] + dt_bias[h]).exp().ln_1p()).exp();
                let update = (&value - &key.dot(&state)) * function("sigmoid", gates[[t, h]]);
                state += &(&key.insert_axis(Axis(1)) * &update);
                recalled.row_mut(t).assign(&(query.dot(&state) / (key_size as f64).sqrt()));
            }
            mixed.slice_mut(s![.., h * width..(h + 1) * width]).assign(&self.rms(
                &format!("{path}.norm"),
                config,
                &recalled,
            ));
        }
        self.linear(&format!("{path}.out_proj"), &(mixed * z.mapv(|gate| function("silu", gate))))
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
            let input = x.clone();
            for (name, branch) in [("attention", &block.attention), ("mlp", &block.mlp)] {
                let Some(branch) = branch else { continue };
                let path = format!(".blocks.{index}.{name}");
                let mut y = if block.parallel { input.clone() } else { x.clone() };
                if block.norm_placement != NormPlacement::After {
                    y = self.layer(&format!("{path}_norm"), &json!(block.norm), &y);
                }
                y = self.layer(&path, &json!(branch), &y);
                if block.norm_placement != NormPlacement::Before {
                    y = self.layer(&format!("{path}_post_norm"), &json!(block.norm), &y);
                }
                x = x + y * block.residual_scale;
            }
        }
        let tied = || self.matrix(".embedding.wte").or(self.matrix(".embedding.weight"));
        let head = if config.head.tied { tied() } else { self.matrix(".head.weight") };
        let logits =
            self.layer(".norm", &json!(config.block.norm), &x).dot(&head.unwrap().t()) * config.head.scale;
        logits.mapv(|logit| config.head.soft_cap.map_or(logit, |cap| cap * (logit / cap).tanh()))
    }
}
