//! What every back end refuses, in the same words. The CUDA back end checks only the indices that the host knows.

use anyhow::{Result, bail, ensure};

use crate::Tensor;

/// Refuses a token id that is not in the table.
pub fn check_ids(ids: impl IntoIterator<Item = i32>, vocab: usize) -> Result<()> {
    match ids.into_iter().find(|&id| !usize::try_from(id).is_ok_and(|id| id < vocab)) {
        Some(id) => bail!("token id {id} is out of range: the vocabulary has {vocab} ids, from 0"),
        None => Ok(()),
    }
}

/// Refuses a target beyond `classes`. A negative one is allowed, and is left out of the loss.
pub fn check_targets(targets: impl IntoIterator<Item = i32>, classes: usize) -> Result<()> {
    match targets.into_iter().find(|&target| usize::try_from(target).is_ok_and(|id| id >= classes)) {
        Some(target) => bail!("target id {target} is out of range: the vocabulary has {classes} ids, from 0"),
        None => Ok(()),
    }
}

/// Refuses a position that is not in the table.
pub fn check_position(position: usize, context: usize) -> Result<()> {
    ensure!(
        position < context,
        "position {position} is out of range: the context has {context} positions, from 0"
    );
    Ok(())
}

/// Refuses one of the cache's lists unless it has an entry for each row of the input.
pub fn check_step_rows(list: &Tensor, rows: usize) -> Result<()> {
    let listed = list.shape().elements();
    ensure!(listed == rows, "the cache was advanced by {listed} tokens, but the input has {rows}");
    Ok(())
}
