//! `mila prepare`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Changes;
use super::output::{Output, grouped};
use super::progress::Progress;
use crate::PrepareOptions;

#[derive(Args)]
pub(super) struct Prepare {
    /// A JSON file or a recipe, whose data and tokenizer count
    config: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Use the tokenizer and the chat template of this model
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// A new or empty folder, to give as --data later [default: the cache, where train finds it]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Prepare {
    pub fn run(self, output: Output) -> Result<()> {
        let (config, mut progress) = (self.changes.load(&self.config)?, Progress::default());
        let options = PrepareOptions { out: self.out, init: self.init };
        let prepared = crate::prepare(&config, &options, |event| progress.observe(event))?;
        output.result(&prepared, || {
            let [train, validation, vocab] =
                [prepared.tokens, prepared.val_tokens, prepared.vocab].map(grouped);
            let out = prepared.folder.display();
            format!("{train} tokens to train on and {validation} to validate on, of {vocab} ids, in {out}")
        })
    }
}
