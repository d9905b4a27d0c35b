//! `mila eval`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use mila_core::Device;
use mila_nn::Residency;

use super::Weights;
use super::output::{Output, grouped};
use super::progress::Progress;
use super::reading::Reading;
use crate::infer::accuracy::{Accuracy, LabelAccuracy};
use crate::infer::answers::AnswerOptions;
use crate::infer::eval::Evaluation;
use crate::infer::scores::ScoreOptions;

#[derive(Args)]
pub(super) struct Eval {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// Text, CSV, JSON, Parquet or .bin files, folders or globs; records with `choices` are scored as multiple choice
    #[arg(long, value_name = "PATH", required = true)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    /// The tokens of each window [default: the training sequence, else the context up to 1024]
    #[arg(long, value_name = "N")]
    sequence: Option<usize>,
    /// Also give the KL from this model, and the top-1 agreement with it; --weights does not apply to it
    #[arg(long, value_name = "MODEL", conflicts_with = "generate")]
    against: Option<PathBuf>,
    /// Write the records that are answered wrongly to this new file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    wrong: Option<PathBuf>,
    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    answers: Answers,
}

#[derive(Args)]
#[command(next_help_heading = "Generated answers")]
struct Answers {
    /// Score the model's greedy answers against the records', in place of its loss
    #[arg(long)]
    generate: bool,
    /// What is compared: whole, number for the last number, or a regular expression [default: whole; number for answers that end as `#### 18`]
    #[arg(long = "match", value_name = "HOW", requires = "generate", allow_hyphen_values = true)]
    matching: Option<String>,
    /// The most tokens of an answer [default: twice the records' longest and 16; at least 256 unless whole answers match]
    #[arg(long, value_name = "N", requires = "generate")]
    max_tokens: Option<usize>,
    /// End an answer before this text; repeat it for more
    #[arg(long, value_name = "TEXT", requires = "generate", allow_hyphen_values = true)]
    stop: Vec<String>,
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn show_loss(found: &Evaluation) -> String {
    let mut line = format!("loss {:.4}  perplexity {:.3}", found.loss, found.perplexity);
    line.extend(found.bits_per_byte.map(|bits| format!("  bits_per_byte {bits:.4}")));
    line.extend(found.kl.map(|kl| format!("  kl {kl:.4}")));
    line.extend(found.top1_agreement.map(|share| format!("  top1_agreement {}", percent(share))));
    format!("{line}  tokens {}", grouped(found.tokens))
}

fn show_labels(labels: &[LabelAccuracy]) -> String {
    const WIDEST: usize = 40;
    let short = |text: &str| format!("{:.WIDEST$}", text.replace(['\n', '\t'], " "));
    let width = labels.iter().map(|own| short(&own.label).chars().count()).fold("label".len(), usize::max);
    let mut table = format!("\n\n{:width$}  records  accuracy  confused with", "label");
    for LabelAccuracy { label, records, accuracy, confused_with } in labels {
        let confusions = confused_with.iter().map(|(answer, count)| format!("\"{}\" {count}", short(answer)));
        let confusions = Vec::from_iter(confusions).join(", ");
        let row = format!(
            "\n{:width$}  {:>7}  {:>8}  {confusions}",
            short(label),
            grouped(*records),
            percent(*accuracy)
        );
        table += row.trim_end();
    }
    table
}

fn show_accuracy(found: &Accuracy) -> String {
    let mut line = format!("accuracy {} ± {:.1}", percent(found.accuracy), 100.0 * found.standard_error);
    line.extend(found.accuracy_norm.map(|share| format!("  accuracy_norm {}", percent(share))));
    line.extend(found.reward_accuracy.map(|share| format!("  reward_accuracy {}", percent(share))));
    line += &format!("  records {}", grouped(found.records));
    if found.labels.is_empty() { line } else { line + &show_labels(&found.labels) }
}

impl Eval {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        self.reading.check("eval")?;
        let mut model = self.weights.open(&self.model, Residency::Packed, device)?;
        let data = self.reading.config(&model, self.data)?;
        let open =
            |other| Weights { weights: None }.open(other, Residency::Packed, device).context("`--against`");
        let Answers { generate, matching, max_tokens, stop } = self.answers;
        let options = ScoreOptions {
            sequence: self.sequence,
            generate: generate.then_some(AnswerOptions { matching, max_tokens, stop }),
            against: self.against.as_deref().map(open).transpose()?,
            wrong: self.wrong,
        };
        let mut progress = Progress::default();
        let scores = model.score(&data, &options, move |event| progress.observe(event))?;
        output.result(&scores, || {
            let lines = scores.loss.iter().map(show_loss).chain(scores.accuracy.iter().map(show_accuracy));
            Vec::from_iter(lines).join("\n")
        })
    }
}
