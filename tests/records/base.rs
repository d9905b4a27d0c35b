//! Tiny random models in transformers' format, with a token for each byte and some special ones.

use mila::nn::{Build, Depth, InitSpec, Model, ModelConfig};
use mila::prelude::*;
use mila::{LanguageModel, Tokenizer};

use crate::*;

/// The special tokens, whose ids count from 256.
pub const SPECIALS: [&str; 7] =
    ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<|User|>", "<|Assistant|>", "<|stop|>"];
pub const END_OF_TEXT: u32 = 256;
pub const IM_END: u32 = 258;
pub const BOS: u32 = 259;
pub const STOP: u32 = 262;
const VOCAB: usize = 272;

pub const CHAT_ML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone, Copy)]
pub struct Base {
    /// Whether the model has learned positions in place of RoPE.
    pub is_gpt2: bool,
    pub context: usize,
    pub end: u32,
    pub has_bos: bool,
    pub template: Option<&'static str>,
    /// A token whose embedding is that of an unused one, as when neither was ever trained.
    pub untrained: Option<u32>,
}

pub const PLAIN: Base =
    Base { is_gpt2: false, context: 384, end: END_OF_TEXT, has_bos: false, template: None, untrained: None };
pub const INSTRUCT: Base = Base { end: IM_END, template: Some(CHAT_ML), ..PLAIN };

impl Base {
    fn tokenizer(self, scratch: &Scratch) -> Tokenizer {
        scratch.train("bytes", &["tokenizer=byte", "train.steps=0"]).unwrap();
        let mut file = read_json(scratch, "bytes/tokenizer.json");
        let added = |(id, content): (u32, &str)| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        file["added_tokens"] = (256..).zip(SPECIALS).map(added).collect();
        if self.has_bos {
            let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            file["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}});
        }
        scratch.write("bytes/tokenizer.json", file.to_string());
        Tokenizer::load(scratch.path("bytes")).unwrap()
    }

    /// A scratch folder with the model in `base`.
    pub fn scratch(self) -> Scratch {
        let scratch = Scratch::new();
        let mut config = json!({"vocab": VOCAB, "context": self.context, "width": 32, "layers": 2, "init": {"std": 0.2},
            "block": {"attention": {"heads": 2}, "mlp": {"hidden": 64}}});
        if !self.is_gpt2 {
            config["block"] = json!({"norm": "rms_norm", "attention": {"heads": 2, "rope": true}, "mlp": {"gated": true, "hidden": 64}});
            config["embedding"] = json!("embedding");
            config["bias"] = json!(false);
        }
        let model =
            Model::declare(ModelConfig::from_json(&config.to_string()).unwrap(), &common::cpu()).unwrap();
        model.init_weights(&InitSpec::new(1)).unwrap();
        if let Some(token) = self.untrained {
            let table = &model.named_parameters(Depth::All)[0].1;
            let mut rows = table.to_tensor().unwrap().to_vec::<f32>().unwrap();
            rows.copy_within(..32, token as usize * 32);
            table.bind(Tensor::from_slice(&rows, [VOCAB, 32], &common::cpu()).unwrap()).unwrap();
        }
        LanguageModel::new(model, Some(self.tokenizer(&scratch))).export_hf(scratch.path("base")).unwrap();
        let settings =
            json!({"eos_token": SPECIALS[self.end as usize - 256], "chat_template": self.template});
        scratch.write("base/tokenizer_config.json", settings.to_string());
        scratch.write("base/generation_config.json", json!({"eos_token_id": self.end}).to_string());
        scratch
    }
}

/// The command that tunes `base` with the recipe, with exact weights.
pub const TUNE: &str = "train smollm2-lora --init base --set model.quantization={}";

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// The summed loss and the count of the answers' tokens, from all the logits of each prompt and answer alone.
pub fn loss_alone(scratch: &Scratch, model: &str, records: &[(Vec<u32>, Vec<u32>)]) -> (f64, usize) {
    let mut model = LanguageModel::open(scratch.path(model), &common::cpu()).unwrap();
    let model = model.model_mut();
    let mut total = 0.0;
    let mut count = 0;
    let mut logits =
        model.build(Build::evaluation([1, model.config().context])).unwrap().new_output().unwrap();
    for (prompt, answer) in records {
        let ids = Vec::from_iter(prompt.iter().chain(answer).map(|&id| id as i32));
        let inputs = Tensor::from_slice(&ids[..ids.len() - 1], [1, ids.len() - 1], &common::cpu()).unwrap();
        model.forward(&inputs, &mut logits).unwrap();
        for (row, &target) in
            logits.to_vec::<f64>().unwrap().chunks(VOCAB).zip(&ids[1..]).skip(prompt.len().max(1) - 1)
        {
            total += row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[target as usize];
            count += 1;
        }
    }
    (total, count)
}

/// Checks that `result`, of `mila eval`, is the loss of these records alone.
#[track_caller]
pub fn assert_scores(scratch: &Scratch, result: &Value, records: &[(Vec<u32>, Vec<u32>)]) {
    let (total, count) = loss_alone(scratch, "base", records);
    assert_eq!(result["tokens"], count);
    common::assert_close(&[number(&result["loss"])], &[total / count as f64], 1e-5, "the loss");
}
