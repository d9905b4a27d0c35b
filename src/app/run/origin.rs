//! The model that a run began from, so that a resume with another `--init` is refused.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mila_core::Device;
use mila_nn::{Component, InitSpec, Model, ModelConfig, ModuleExt};
use serde::{Deserialize, Serialize};

use crate::app::config::Config;
use crate::app::tuning::architecture;
use crate::formats::locate;
use crate::io::files;
use crate::model::LanguageModel;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Origin {
    /// Random weights.
    Scratch,
    /// The model of `--init`: its absolute path or its hub name, and a hash of its weights.
    Init { name: String, sha256: String },
}

fn absolute(init: &Path) -> String {
    files::absolute(Path::new(""), init).components().as_path().display().to_string()
}

/// Whether `init` is on this machine, as opposed to a hub name or a path that is gone.
fn is_local(init: &Path) -> bool {
    init.exists() || locate::best_checkpoint(init).is_ok_and(|best| best.is_some())
}

impl Origin {
    /// Of a run that begins now.
    pub fn of(init: Option<&Path>) -> Result<Self> {
        let Some(init) = init else { return Ok(Self::Scratch) };
        let name = if is_local(init) { absolute(init) } else { init.display().to_string() };
        Ok(Self::Init { name, sha256: LanguageModel::weights_sha256(init)? })
    }

    /// The model that the run of `config` began with. `init` is where it is now, if that was given.
    pub fn reopen(
        origin: Option<&Self>,
        init: Option<&Path>,
        config: &Config,
        device: &Device,
    ) -> Result<Model> {
        let model = match origin.context("the run does not say what it began from")? {
            Self::Scratch => Model::declare(config.model.clone(), device)?,
            Self::Init { name, sha256 } => {
                let source = init.unwrap_or(Path::new(name));
                let open = || {
                    ensure!(LanguageModel::weights_sha256(source)? == *sha256, "it has other weights now");
                    config.open_for_training(source, Some(source), device, &mut |_| {})
                };
                let advice = || {
                    format!(
                        "more steps or new validation data need {name}, which the run began from; name it with `--init`"
                    )
                };
                open().with_context(advice)?.model
            }
        };
        config.train.freeze(&model)?;
        model.init_weights(&InitSpec::new(config.train.seed))?;
        Ok(model)
    }

    /// Refuses an `init` that the run of `model` did not begin from. The model may have moved. A resume reads only
    /// its checkpoint, so under the same name the model may also be gone, or have a newer commit on the hub.
    pub fn expect(origin: Option<&Self>, init: &Path, model: &ModelConfig, device: &Device) -> Result<()> {
        const FIX: &str = "to carry the run on, give its own config.json and no `--init`; to tune that model, choose \
                           another `--out`";
        let shown = init.display();
        let is_gone_under =
            |name: &str| !is_local(init) && (init == Path::new(name) || absolute(init) == name);
        match origin {
            Some(Self::Scratch) => {
                bail!("can't resume: the run began with no `--init`, not from {shown}; {FIX}")
            }
            Some(Self::Init { name, .. }) if is_gone_under(name) => {}
            Some(Self::Init { name, sha256 }) => {
                let refusal = || format!("can't resume: `--init` was {name} and is now {shown}");
                let found = LanguageModel::weights_sha256(init).with_context(refusal)?;
                ensure!(found == *sha256, "{}, which has other weights; {FIX}", refusal());
            }
            None if model.lora.as_ref().and_then(|lora| lora.base.as_deref()).is_some_and(is_gone_under) => {}
            // Only the architecture can be compared.
            None => {
                let theirs = LanguageModel::inspect(init, None, device)
                    .with_context(|| format!("can't resume with `--init {shown}` ({FIX})"))?;
                ensure!(
                    architecture(theirs.model.config()) == architecture(model),
                    "can't resume: the run's model is not that of `--init {shown}`; {FIX}"
                );
            }
        }
        Ok(())
    }
}
