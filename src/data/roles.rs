//! What the files of a data set's folder are for, by their names.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::input::{Input, Kind, extension};
use super::left_out::{LeftOut, Reason};
use super::record::{Tally, UnknownLayout};
use super::settings::Settings;
use super::table::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Train,
    Validation,
    Test,
}

fn role_of_word(word: &str) -> Option<Role> {
    match &*word.trim_end_matches(|last: char| last.is_ascii_digit()).to_ascii_lowercase() {
        "train" | "training" | "trainset" => Some(Role::Train),
        "validation" | "valid" | "val" | "dev" | "eval" | "validate" | "evaluation" => Some(Role::Validation),
        "test" | "testing" | "testset" => Some(Role::Test),
        _ => None,
    }
}

/// The last telling word of the file's name, as in `data/test-00000-of-00002.parquet`, or else the name of a folder
/// between `root` and it.
fn named_role(file: &Path, root: &Path) -> Option<Role> {
    let name = file.file_name()?.to_string_lossy();
    let mut words = name.split(|character: char| !character.is_ascii_alphanumeric());
    let mut folders = file.parent()?.strip_prefix(root).unwrap_or(Path::new("")).iter().rev();
    words
        .by_ref()
        .rev()
        .find_map(role_of_word)
        .or_else(|| folders.find_map(|name| role_of_word(name.to_str()?)))
}

/// The role of each of the `inputs` that were found under `root`. There are none unless their names give several.
pub(super) fn roles(inputs: &[Input], root: &Path) -> Option<Vec<Role>> {
    let is_data = |input: &Input| {
        input.is_records() || ["txt", "raw", "tokens", "bin"].contains(&&*extension(&input.name))
    };
    let named =
        Vec::from_iter(inputs.iter().map(|input| named_role(&input.name, root).filter(|_| is_data(input))));
    // Among books and notes, a name such as `test.txt` says nothing unless there is a `train.txt` too.
    let has_train = named.contains(&Some(Role::Train));
    let role = |(input, named): (&Input, Option<Role>)| {
        named.filter(|_| has_train || input.is_records()).unwrap_or(Role::Train)
    };
    let roles = Vec::from_iter(inputs.iter().zip(named).map(role));
    roles.iter().any(|&role| role != roles[0]).then_some(roles)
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

/// Whether a folder's `.bin` files only lie among its `others`. They are token ids if one is `train.bin`, or if their
/// names make a training and a validation split.
pub(super) fn are_strays(binaries: &[&PathBuf], others: &[Input]) -> bool {
    let names = Vec::from_iter(binaries.iter().map(|file| lower_case_name(file)));
    let says = |words: &[&str]| {
        let mut all = names.iter().flat_map(|name| name.split(|character: char| !character.is_alphabetic()));
        all.any(|word| words.contains(&word))
    };
    // Fewer words count than for roles, as checkouts hold the likes of `training_args.bin` and `eval_log.bin`.
    let are_ids = names.iter().any(|name| name == "train.bin")
        || (says(&["train"]) && says(&["val", "valid", "validation"]));
    others.iter().any(|input| input.tokens().is_none() && !is_description(input)) && !are_ids
}

fn has_unknown_layout(input: &Input, settings: &Settings) -> bool {
    let Kind::Records(format @ (Format::Json | Format::Delimited)) = input.kind else { return false };
    let first = || -> Result<_> {
        let Some((row, _)) = format.open(&input.file, settings)?.next_row()? else { return Ok(None) };
        settings.record(row, &mut Tally::default())
    };
    first().is_err_and(|error| error.is::<UnknownLayout>())
}

/// Drops what lies in a folder beside its data: the descriptions of records or ids, or the stray tables among prose.
pub(super) fn drop_bystanders(inputs: &mut Vec<Input>, settings: &Settings, left_out: &mut LeftOut) {
    let has_prose = inputs.iter().any(|input| matches!(input.kind, Kind::Text) && !is_description(input));
    let mut records = inputs.iter().filter(|input| input.is_records());
    let are_strays =
        has_prose && settings.columns.is_empty() && records.all(|input| has_unknown_layout(input, settings));
    let role = |input: &Input| named_role(&input.name, input.name.parent()?);
    let has_train = inputs.iter().any(|input| input.is_records() && role(input) == Some(Role::Train));
    let describes = |input: &mut Input| {
        is_description(input) || (has_train && role(input).is_none() && has_unknown_layout(input, settings))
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
