//! Assigns a folder's files to the train, validation and test splits by their names, and drops those that are no
//! data.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::input::{Input, Kind, extension};
use super::left_out::{LeftOut, Reason};
use super::record::{RecordStats, UnknownLayout};
use super::settings::Settings;
use super::table::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Split {
    Train,
    Validation,
    Test,
}

fn split_of_word(word: &str) -> Option<Split> {
    match &*word.trim_end_matches(|last: char| last.is_ascii_digit()).to_ascii_lowercase() {
        "train" | "training" | "trainset" => Some(Split::Train),
        "validation" | "valid" | "val" | "dev" | "eval" | "validate" | "evaluation" => {
            Some(Split::Validation)
        }
        "test" | "testing" | "testset" => Some(Split::Test),
        _ => None,
    }
}

/// The split that `file` is named for: by the last such word in its name, as in `data/test-00000-of-00002.parquet`,
/// or else by a folder between `root` and the file.
fn named_split(file: &Path, root: &Path) -> Option<Split> {
    let name = file.file_name()?.to_string_lossy();
    let mut words = name.split(|character: char| !character.is_ascii_alphanumeric());
    let mut folders = file.parent()?.strip_prefix(root).unwrap_or(Path::new("")).iter().rev();
    words
        .by_ref()
        .rev()
        .find_map(split_of_word)
        .or_else(|| folders.find_map(|name| split_of_word(name.to_str()?)))
}

/// The split of each of the `inputs` that were found under `root`, or `None` if all are in the same one.
pub(super) fn splits(inputs: &[Input], root: &Path) -> Option<Vec<Split>> {
    let is_data = |input: &Input| {
        input.is_records() || ["txt", "raw", "tokens", "bin"].contains(&&*extension(&input.name))
    };
    let named =
        Vec::from_iter(inputs.iter().map(|input| named_split(&input.name, root).filter(|_| is_data(input))));
    // Among books and notes, a name such as `test.txt` says nothing unless there is a `train.txt` too.
    let has_train = named.contains(&Some(Split::Train));
    let split = |(input, named): (&Input, Option<Split>)| {
        named.filter(|_| has_train || input.is_records()).unwrap_or(Split::Train)
    };
    let splits = Vec::from_iter(inputs.iter().zip(named).map(split));
    splits.iter().any(|&split| split != splits[0]).then_some(splits)
}

fn lower_case_name(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// Whether `file` is a README, a licence or the like.
pub(super) fn is_notice(file: &Path) -> bool {
    let name = lower_case_name(file);
    ["readme", "license", "licence", "citation"].iter().any(|start| name.starts_with(start))
}

/// Whether a text file describes a data set, and is no part of it.
pub(super) fn is_description(input: &Input) -> bool {
    matches!(input.kind, Kind::Text) && (is_notice(&input.name) || extension(&input.name) == "json")
}

/// Whether a folder's `.bin` files are unrelated to the text or records in `others`. They count as token ids if one
/// is `train.bin`, or if their names make a training and a validation split.
pub(super) fn are_strays(binaries: &[&PathBuf], others: &[Input]) -> bool {
    let names = Vec::from_iter(binaries.iter().map(|file| lower_case_name(file)));
    let says = |words: &[&str]| {
        let mut all = names.iter().flat_map(|name| name.split(|character: char| !character.is_alphabetic()));
        all.any(|word| words.contains(&word))
    };
    // Fewer words count than for splits, as checkouts hold the likes of `training_args.bin` and `eval_log.bin`.
    let are_ids = names.iter().any(|name| name == "train.bin")
        || (says(&["train"]) && says(&["val", "valid", "validation"]));
    others.iter().any(|input| input.tokens().is_none() && !is_description(input)) && !are_ids
}

fn has_unknown_layout(input: &Input, settings: &Settings) -> bool {
    let Kind::Records(format @ (Format::Json | Format::Delimited)) = input.kind else { return false };
    let first = || -> Result<_> {
        let Some((row, _)) = format.open(&input.file, settings)?.next_row()? else { return Ok(None) };
        settings.record(row, &mut RecordStats::default())
    };
    first().is_err_and(|error| error.is::<UnknownLayout>())
}

/// Drops what lies in a folder beside its data: the descriptions of records or ids, or the stray tables among prose.
pub(super) fn drop_non_data(inputs: &mut Vec<Input>, settings: &Settings, left_out: &mut LeftOut) {
    let has_prose = inputs.iter().any(|input| matches!(input.kind, Kind::Text) && !is_description(input));
    let mut records = inputs.iter().filter(|input| input.is_records());
    let are_strays =
        has_prose && settings.columns.is_empty() && records.all(|input| has_unknown_layout(input, settings));
    let split = |input: &Input| named_split(&input.name, input.name.parent()?);
    let has_train = inputs.iter().any(|input| input.is_records() && split(input) == Some(Split::Train));
    let describes = |input: &mut Input| {
        is_description(input) || (has_train && split(input).is_none() && has_unknown_layout(input, settings))
    };
    let has_records = inputs.iter().any(Input::is_records);
    let has_only_ids = !has_prose && inputs.iter().any(|input| input.tokens().is_some());
    if has_records && are_strays {
        for input in inputs.extract_if(.., |input| input.is_records()) {
            left_out.add(Reason::UnknownLayout, &input.name);
        }
    } else if has_records || has_only_ids {
        for input in inputs.extract_if(.., describes) {
            left_out.add(Reason::Description, &input.name);
        }
    }
}
