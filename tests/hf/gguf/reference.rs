//! What llama.cpp computes from a file, written out plainly. `scripts/check_gguf.py` runs the real one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::file::File;

type Vector = Vec<f32>;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(to: &mut [f32], scale: f32, values: &[f32]) {
    assert_eq!(to.len(), values.len());
    for (to, value) in to.iter_mut().zip(values) {
        *to += scale * value;
    }
}

fn softmax(scores: Vector) -> Vector {
    let most = scores.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = scores.iter().map(|score| (score - most).exp()).sum();
    scores.iter().map(|score| (score - most).exp() / sum).collect()
}

struct Network<'a> {
    file: &'a File,
    architecture: &'a str,
    values: BTreeMap<&'a str, Vector>,
    used: RefCell<BTreeSet<String>>,
}

/// The logits at each position.
pub fn logits(file: &File, ids: &[i32]) -> Vector {
    let network = Network {
        file,
        architecture: file.metadata["general.architecture"].as_str().unwrap(),
        values: file.tensors.iter().map(|(name, stored)| (&**name, stored.values())).collect(),
        used: RefCell::default(),
    };
    let mut caches = vec![Vec::new(); network.count("block_count")];
    let logits = ids.iter().flat_map(|&id| network.step(id as usize, &mut caches)).collect();
    assert!(network.used.borrow().iter().eq(file.tensors.keys()), "llama.cpp refuses a tensor with no use");
    logits
}

impl Network<'_> {
    fn setting(&self, key: &str) -> &serde_json::Value {
        &self.file.metadata[format!("{}.{key}", self.architecture)]
    }

    fn count(&self, key: &str) -> usize {
        self.setting(key).as_u64().expect(key) as usize
    }

    fn real(&self, key: &str) -> Option<f32> {
        self.setting(key).as_f64().filter(|_| self.setting(key).is_f64()).map(|real| real as f32)
    }

    fn granite(&self, key: &str) -> Option<f32> {
        self.real(key).filter(|_| self.architecture == "granitemoe")
    }

    fn tensor(&self, name: &str) -> Option<&[f32]> {
        let values = self.values.get(name)?;
        self.used.borrow_mut().insert(name.into());
        Some(values)
    }

    /// The linear layer `name`. In a stack of experts, `expert` chooses the matrix.
    fn linear(&self, name: &str, expert: usize, x: &[f32]) -> Vector {
        let weight = format!("{name}.weight");
        let sizes = &self.file.tensors[&weight].sizes;
        let rows = self.tensor(&weight).unwrap().chunks(sizes[0]).skip(expert * sizes[1]).take(sizes[1]);
        let mut out: Vector = rows.map(|row| dot(row, x)).collect();
        if let Some(bias) = self.tensor(&format!("{name}.bias")) {
            add(&mut out, 1.0, bias);
        }
        out
    }

    fn norm(&self, name: &str, x: &[f32]) -> Vector {
        let count = x.len() as f32;
        let is_gpt2 = self.architecture == "gpt2";
        let mean = if is_gpt2 { x.iter().sum::<f32>() / count } else { 0.0 };
        let key = if is_gpt2 { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
        let square = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / count + self.real(key).unwrap();
        let gain = self.tensor(&format!("{name}.weight")).unwrap();
        let mut out: Vector = x.iter().zip(gain).map(|(x, gain)| (x - mean) / square.sqrt() * gain).collect();
        if is_gpt2 {
            add(&mut out, 1.0, self.tensor(&format!("{name}.bias")).unwrap());
        }
        out
    }

    fn rotated(&self, name: &str, x: &[f32], position: usize) -> Vector {
        let heads = self.linear(name, 0, x);
        let size = self.count("rope.dimension_count");
        let is_qwen = self.architecture.starts_with("qwen");
        let divisors = if is_qwen { None } else { self.tensor("rope_freqs.weight") };
        let rotate = |head: &[f32]| {
            let mut head = if self.architecture == "qwen3" {
                self.norm(&format!("{name}_norm"), head)
            } else {
                head.into()
            };
            for pair in 0..size / 2 {
                let frequency = self.real("rope.freq_base").unwrap().powf(-2.0 * pair as f32 / size as f32)
                    / self.real("rope.scaling.factor").unwrap_or(1.0)
                    / divisors.map_or(1.0, |divisors| divisors[pair]);
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                let (a, b) = if is_qwen { (pair, pair + size / 2) } else { (2 * pair, 2 * pair + 1) };
                let first = head[a];
                let second = head[b];
                head[a] = first * cos - second * sin;
                head[b] = first * sin + second * cos;
            }
            head
        };
        heads.chunks(size).flat_map(rotate).collect()
    }

    fn attention(&self, block: &str, x: &[f32], cache: &mut Vec<[Vector; 2]>) -> Vector {
        let heads = self.count("attention.head_count");
        let (size, group, [q, k, v]) = if self.architecture == "gpt2" {
            let all = self.linear(&format!("{block}.attn_qkv"), 0, x);
            (x.len() / heads, 1, [0, 1, 2].map(|part| all[part * x.len()..][..x.len()].to_vec()))
        } else {
            let [q, k] = ["q", "k"].map(|part| self.rotated(&format!("{block}.attn_{part}"), x, cache.len()));
            let v = self.linear(&format!("{block}.attn_v"), 0, x);
            (self.count("attention.key_length"), heads / self.count("attention.head_count_kv"), [q, k, v])
        };
        cache.push([k, v]);
        let scale = self.granite("attention.scale").unwrap_or((size as f32).powf(-0.5));
        let mut mixed = vec![0.0; heads * size];
        for (head, (query, out)) in q.chunks(size).zip(mixed.chunks_mut(size)).enumerate() {
            let own = head / group * size..(head / group + 1) * size;
            let scores = cache.iter().map(|[k, _]| scale * dot(query, &k[own.clone()])).collect();
            for (share, [_, v]) in softmax(scores).into_iter().zip(&*cache) {
                add(out, share, &v[own.clone()]);
            }
        }
        self.linear(&format!("{block}.attn_output"), 0, &mixed)
    }

    fn mlp(&self, block: &str, suffix: &str, expert: usize, x: &[f32]) -> Vector {
        let linear = |name: &str, x: &[f32]| self.linear(&format!("{block}.ffn_{name}{suffix}"), expert, x);
        let up = linear("up", x).into_iter();
        assert_eq!(up.len(), self.count("feed_forward_length"));
        let hidden: Vector = match self.architecture {
            "gpt2" => {
                up.map(|x| 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh())).collect()
            }
            _ => up.zip(linear("gate", x)).map(|(up, gate)| up * gate / (1.0 + (-gate).exp())).collect(),
        };
        linear("down", &hidden)
    }

    fn experts(&self, block: &str, x: &[f32]) -> Vector {
        let mut scores =
            Vec::from_iter(self.linear(&format!("{block}.ffn_gate_inp"), 0, x).into_iter().zip(0..));
        assert_eq!(scores.len(), self.count("expert_count"));
        scores.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (scores, chosen): (Vector, Vec<usize>) =
            scores[..self.count("expert_used_count")].iter().copied().unzip();
        let mut out = vec![0.0; x.len()];
        for (share, expert) in softmax(scores).into_iter().zip(chosen) {
            add(&mut out, share, &self.mlp(block, "_exps", expert, x));
        }
        out
    }

    fn step(&self, id: usize, caches: &mut [Vec<[Vector; 2]>]) -> Vector {
        let width = self.count("embedding_length");
        let row = |name: &str, row: usize| &self.tensor(name).unwrap()[row * width..][..width];
        let mut x = vec![0.0; width];
        let residual = self.granite("residual_scale").unwrap_or(1.0);
        add(&mut x, self.granite("embedding_scale").unwrap_or(1.0), row("token_embd.weight", id));
        if self.architecture == "gpt2" {
            assert_eq!(self.file.tensors["position_embd.weight"].sizes[1], self.count("context_length"));
            add(&mut x, 1.0, row("position_embd.weight", caches[0].len()));
        }
        for (layer, cache) in caches.iter_mut().enumerate() {
            let block = format!("blk.{layer}");
            let mixed = self.attention(&block, &self.norm(&format!("{block}.attn_norm"), &x), cache);
            add(&mut x, residual, &mixed);
            let normed = self.norm(&format!("{block}.ffn_norm"), &x);
            let is_dense = self.setting("expert_count").is_null();
            add(
                &mut x,
                residual,
                &if is_dense { self.mlp(&block, "", 0, &normed) } else { self.experts(&block, &normed) },
            );
        }
        let head = if self.values.contains_key("output.weight") { "output" } else { "token_embd" };
        let logits = self.linear(head, 0, &self.norm("output_norm", &x));
        assert_eq!(logits.len(), self.count("vocab_size"));
        logits.iter().map(|logit| logit / self.granite("logit_scale").unwrap_or(1.0)).collect()
    }
}
