//! Fitting a run to its data: its sequence, its order, its steps and its warm-up.

use anyhow::{Result, ensure};
use mila_core::Device;

use super::state::LanguageRunState;
use crate::app::config::Config;
use crate::app::fitting::Context;
use crate::data::{Corpus, Fit, Lengths, Order, Packing, Pairs, Windows};
use crate::infer::eval_set::EvalSet;
use crate::io::show::grouped;
use crate::model::SequenceLimits;
use crate::train::TrainConfig;
use crate::train::language_task::TokenData;

/// A sequence of `"auto"` is packed to four times the mean record, or to this if that is more.
const LEAST_PACKED: usize = 512;
const FEW_STEPS: u64 = 30;

/// Settles `train.sequence`, and refuses records that it can't hold. `context` is that of a model that exists already.
pub(super) fn fit_sequence(
    config: &mut Config,
    corpus: &Corpus,
    context: Option<usize>,
    state: &mut LanguageRunState,
    note: &mut dyn FnMut(&str),
) -> Result<Fit> {
    let context = Context::of(config, context);
    let fit = Fit { cuts_records: state.is_legacy(), ..corpus.fit(config, context)? };
    corpus.check_fit(fit, context)?.inspect(|text| note(text));
    // One long record must not make every step so large that an epoch has only a few.
    if config.train.sequence == TrainConfig::AUTO_SEQUENCE && !fit.is_paired {
        let Lengths { total, records, .. } = corpus.lengths(config, context)?;
        let usual = (4 * total).checked_div(records).map(|length| length.max(LEAST_PACKED));
        state.packed_to = usual.filter(|&length| length < fit.sequence);
    }
    config.train.sequence = fit.sequence;
    Ok(fit)
}

fn nothing_left(sequence: usize) -> String {
    format!(
        "no record is left to train on with a `train.sequence` of {sequence}; raise it, or set it to \"auto\""
    )
}

/// Orders the data, and settles `train.steps` and the warm-up. `config.model` is the model that is trained.
pub(super) fn token_data(
    config: &mut Config,
    corpus: &Corpus,
    fit: Fit,
    device: &Device,
    state: &mut LanguageRunState,
    note: &mut dyn FnMut(&str),
) -> Result<TokenData> {
    let Config { train, model, .. } = config;
    let limits = SequenceLimits::of(model, device)?;
    let order = if fit.is_paired {
        let pairs = Pairs::new(&corpus.train, fit, limits)?;
        ensure!(pairs.len() > 0, nothing_left(train.sequence));
        ensure!(
            pairs.ties < pairs.len(),
            "every pair's `chosen` and `rejected` are the same within the sequence of {} tokens, so there is nothing to \
             prefer; check the columns, or raise `train.sequence`",
            train.sequence
        );
        if pairs.ties > 0 {
            note(&format!(
                "warning: in {} of the pairs, both answers are the same, which teaches nothing",
                pairs.ties
            ));
        }
        let held_out = Pairs::new(&corpus.validation, fit, limits)?.len();
        note(&format!("{} pairs to train on and {} to validate on", grouped(pairs.len()), grouped(held_out)));
        Order::Pairs { pairs: pairs.into(), seed: train.seed }
    } else if corpus.train.holds_examples() {
        let length = state.packed_to.unwrap_or(train.sequence);
        let packing = Packing::new(&corpus.train, fit, length, limits.can_pack)?;
        ensure!(packing.sequences() > 0, nothing_left(train.sequence));
        Order::Examples {
            packing,
            seed: train.seed,
            from: *state.examples_from.get_or_insert(state.trainer.step),
        }
    } else {
        let windows = Windows::new(corpus.train.len(), train.sequence, train.seed)?;
        Order::Stream { tokens: corpus.train.clone(), windows, masks_documents: train.mask_documents }
    };
    let steps_per_epoch = order.steps_per_epoch(train.sequences());
    train.settle_steps(steps_per_epoch);

    if let Order::Examples { packing, .. } = &order {
        let records = grouped(Lengths::of_kept(&[&corpus.train], fit)?.records);
        let held_out = grouped(Lengths::of_kept(&[&corpus.validation], fit)?.records);
        let padding = 1.0 - packing.positions() as f64 / packing.capacity as f64;
        note(&format!(
            "{records} records to train on and {held_out} to validate on; an epoch is {} sequences of {} tokens, \
                 {:.0}% of them unfilled, in {steps_per_epoch} steps",
            grouped(packing.sequences()),
            state.packed_to.unwrap_or(train.sequence),
            100.0 * padding
        ));
    }
    if train.epochs.is_some() && (1..FEW_STEPS).contains(&train.steps) {
        note(&format!(
            "the run has only {} steps, which teach little; `--set train.epochs=N` gives it more",
            train.steps
        ));
    }
    let mut validation = None;
    if !fit.is_paired {
        // A teacher validates too, and may have a shorter context than the student.
        let context = if train.objective.teacher().is_some() { train.sequence } else { limits.context };
        validation = EvalSet::new(
            &corpus.validation,
            fit,
            train.mask_documents,
            SequenceLimits { context, ..limits },
        )?;
        if validation.is_none() && !corpus.validation.is_empty() {
            note("the validation split has nothing to predict, so there will be no validation loss");
        }
    }
    ensure!(
        train.early_stop == 0 || !corpus.validation.is_empty() || train.score.is_some(),
        "`train.early_stop` needs something to validate on; set `data.validation`"
    );
    Ok(TokenData {
        order,
        held_out: corpus.validation.clone(),
        validation,
        fit,
        limits,
        largest_id: corpus.train.largest()?.max(corpus.validation.largest()?).unwrap_or(0),
        sequence: train.sequence,
        eval_tokens: train.eval_tokens,
    })
}
