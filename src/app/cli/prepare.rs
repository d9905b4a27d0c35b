//! `mila prepare`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Changes;
use super::output::{Output, grouped, print, print_green, visible};
use super::progress::Progress;
use crate::app::prepare::{PrepareOptions, Prepared};
use crate::data::Span;

#[derive(Args)]
pub(super) struct Prepare {
    /// A JSON file or a recipe, which gives the data and the tokenizer
    config: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Use the tokenizer and the chat template of this model
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// A new or empty folder, to give as --data later [default: the cache, where train finds it]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the first N training records as the model will see them, with what is learnt between ⟦ and ⟧
    #[arg(long, value_name = "N", default_value_t = 0)]
    show: usize,
}

impl Prepare {
    pub fn run(self, output: Output) -> Result<()> {
        let config = self.changes.load(&self.config)?;
        let mut progress = Progress::default();
        let options = PrepareOptions { out: self.out, init: self.init, show: self.show };
        let prepared = crate::app::prepare::prepare(&config, &options, move |event| progress.observe(event))?;
        if !output.json {
            for (spans, number) in prepared.shown.iter().zip(1usize..) {
                match prepared.records {
                    0 => print("--- the start of the stream\n")?,
                    _ => print(&format!("--- training record {number}\n"))?,
                }
                print_record(spans)?;
            }
        }
        output.result(&prepared, || summary(&prepared))
    }
}

/// Prints a record, with brackets around the tokens that have a loss. It is meant for reading, so control characters
/// are spelled out even in a pipe.
fn print_record(spans: &[Span]) -> Result<()> {
    for span in spans {
        // The model sees a carriage return even at a line's end.
        let text = visible(&span.text.replace('\r', "\\r"));
        if span.learnt { print_green(&format!("⟦{text}⟧"))? } else { print(&text)? }
    }
    print("\n\n")
}

fn summary(prepared: &Prepared) -> String {
    let Prepared { tokens, val_tokens, records, val_records, longest, vocab, .. } = *prepared;
    let [tokens, val_tokens, val_records, longest, vocab] =
        [tokens, val_tokens, val_records, longest, vocab].map(grouped);
    let mut lines = Vec::new();
    if records > 0 {
        let unused =
            if prepared.unused_keys.is_empty() { "none".into() } else { prepared.unused_keys.join(", ") };
        lines.push(format!(
            "{} records to train on and {val_records} to validate on; the longest has {longest} tokens; unused keys: {}",
            grouped(records),
            unused.replace(char::is_control, " ")
        ));
    }
    let out = prepared.folder.display();
    lines.push(format!(
        "{tokens} tokens to train on and {val_tokens} to validate on, of {vocab} ids, in {out}"
    ));
    lines.join("\n")
}
