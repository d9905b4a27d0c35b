//! A step's figures, over all ranks.

use anyhow::Result;
use mila_nn::{Counts, Metrics};

use super::StepReport;
use crate::Ranks;
use crate::ranks::Totals;

/// The counts of the whole step, or `None` if any rank has been asked to stop.
pub(super) fn open_step(
    own: Counts,
    stop: bool,
    ranks: &Ranks,
    totals: &mut Totals,
) -> Result<Option<Counts>> {
    let own = [own.targets, own.sequences, own.tokens, stop.into()];
    let sums = totals.sum(ranks, own.map(|count| count as f64))?;
    let [targets, sequences, tokens, stops] = std::array::from_fn(|index| sums[index] as usize);
    Ok((stops == 0).then_some(Counts { targets, sequences, tokens }))
}

/// Fills in the losses and the experts' load. Each rank's means count by its part of the `whole`.
pub(super) fn close_step(
    report: &mut StepReport,
    metrics: &Metrics,
    (own, whole): (Counts, Counts),
    ranks: &Ranks,
    totals: &mut Totals,
) -> Result<()> {
    let part = |own: usize, whole: usize| own as f64 / whole.max(1) as f64;
    let routers = &metrics.routers;
    let sequences = part(own.sequences, whole.sequences);
    let losses = [
        metrics.loss * part(own.targets, whole.targets),
        routers.iter().map(|router| router.balance_loss).sum::<f64>() * sequences,
        routers.iter().map(|router| router.z_loss).sum::<f64>() * sequences,
    ];
    let loads =
        routers.iter().flat_map(|router| &router.load).map(|share| share * part(own.tokens, whole.tokens));
    let (losses, loads) = totals.sum(ranks, losses.into_iter().chain(loads))?.split_at(losses.len());

    let mean = |sum: f64| (!routers.is_empty()).then(|| sum / routers.len() as f64);
    report.loss = losses[0];
    report.balance_loss = mean(losses[1]);
    report.z_loss = mean(losses[2]);
    report.expert_load.resize_with(routers.len(), Vec::new);
    let mut loads = loads.iter().map(|&share| share as f32);
    for (load, router) in report.expert_load.iter_mut().zip(routers) {
        load.clear();
        load.extend(loads.by_ref().take(router.load.len()));
    }
    Ok(())
}
