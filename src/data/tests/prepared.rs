//! Long texts, shards and the cache.

use std::collections::BTreeSet;
use std::path::Path;

use mila_core::Random;

use super::records::{RECORDS, shown};
use super::*;
use crate::data::corpus::Keep;
use crate::data::shards::{MANIFEST, Shards, Writer};

fn prepare(folder: &TempDir, data: Value, choice: TokenizerChoice, out: &str) -> Result<Corpus> {
    let mut data: DataConfig = serde_json::from_value(data)?;
    data.resolve_paths(|_| folder.path());
    Corpus::load_to(Keep::In(&folder.path().join(out)), &data, &Settings::of(&data, 1)?, choice, &mut |_| {})
}

fn words(count: u64) -> String {
    let parts = ["the ", "cat", "é", "猫", ". ", "\r\n", "\n", "  ", "42", " sat"];
    (0..count).map(|i| parts[Random::new(1).below(i, 10) as usize]).collect()
}

#[test]
fn a_long_text_gets_the_ids_that_it_gets_whole() {
    let folder = tempfile::tempdir().unwrap();
    let text = words(150_000);
    fs::write(folder.path().join("a.txt"), &text).unwrap();
    let tokenizer = Tokenizer::make(&TokenizerConfig::Bpe { vocab: 300 }, &[&words(999)], &[]).unwrap();
    let given = TextFiles::of(Some(tokenizer.clone()));
    let corpus =
        prepare(&folder, json!({"train": "a.txt", "validation": 0.25}), Given(&given), "out").unwrap();
    let (train, validation) = text.split_at(text.char_indices().nth(text.chars().count() * 3 / 4).unwrap().0);
    for (tokens, text) in [(corpus.train, train), (corpus.validation, validation)] {
        assert!(tokens.to_vec() == Tokens::from(tokenizer.encode(text).unwrap()).to_vec());
    }
}

#[test]
fn a_tokenizer_learns_from_a_bounded_sample_of_all_the_training_text() {
    let folder = tempfile::tempdir().unwrap();
    let text = ["a", "é", "c"].map(|letter| letter.repeat(102_400)).concat();
    fs::write(folder.path().join("a.txt"), &text).unwrap();
    let sources = [DataSource::Path(folder.path().into())];
    let settings = Settings::of(&DataConfig::default(), 1).unwrap();
    let listing = listing::Listing::of(&sources, listing::Purpose::Training, &settings, &mut |_| {}).unwrap();
    let mut plan = reading::Plan::new([listing.inputs, Vec::new()], &settings, 1.0 / 3.0);
    let scan = scan::Scan::of(&mut plan, false, &mut |_| {}).unwrap();
    let sample = |most| scan.sample(&plan, most, &mut |_| {}).unwrap();
    assert!(sample(204_800) == [text.trim_end_matches('c')]);
    assert!(sample(5120).concat() == ["a", "é"].map(|letter| letter.repeat(2560)).concat());
}

#[test]
fn a_prepared_folder_gives_what_its_data_gave() {
    let folder = folder();
    fs::write(folder.path().join("a.jsonl"), RECORDS).unwrap();
    let both = |corpus: &Corpus| [&corpus.train, &corpus.validation].map(|tokens| shown(tokens, corpus));
    let (direct, _) = load(&folder, json!({"train": ["text", "a.jsonl"]}), Make(BPE)).unwrap();
    prepare(&folder, json!({"train": ["text", "a.jsonl"]}), Make(BPE), "out").unwrap();
    let [train, validation] = both(&direct);
    let cases = [
        (json!({"train": "out"}), Make(CHAR), [&*train, &validation]),
        (json!({"train": "out", "validation": 0}), Given(&direct.text), [&train, ""]),
        (
            json!({"train": "out/train-*.bin", "validation": ["out/val*.bin"]}),
            Given(&direct.text),
            [&train, &validation],
        ),
    ];
    for (data, choice, expected) in cases {
        let corpus = load(&folder, data, choice).unwrap().0;
        assert_eq!(both(&corpus), expected);
        assert_eq!(corpus.text.identity().unwrap(), direct.text.identity().unwrap());
        assert_eq!(corpus.train.fingerprint().unwrap(), direct.train.fingerprint().unwrap());
    }
    let refusals = [
        (load(&folder, json!({"train": "out"}), Make(BYTE)).map(drop), "prepared with another tokenizer"),
        (prepare(&folder, json!({"train": "ten.txt"}), Make(BYTE), "out").map(drop), "overwrites nothing"),
        (prepare(&folder, json!({"train": "ids"}), Make(BYTE), "new").map(drop), "need no preparing"),
    ];
    for (outcome, cause) in refusals {
        assert!(format!("{:#}", outcome.unwrap_err()).contains(cause), "{cause}");
    }
}

#[test]
fn examples_that_were_prepared_whole_are_held_out_whole() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.jsonl"), RECORDS).unwrap();
    prepare(&folder, json!({"train": "a.jsonl", "validation": 0}), Make(BYTE), "out").unwrap();
    let records = |share: f64| {
        let corpus = load(&folder, json!({"train": "out", "validation": share}), Make(BYTE)).unwrap().0;
        [&corpus.train, &corpus.validation]
            .map(|tokens| BTreeSet::from_iter(shown(tokens, &corpus).split_inclusive("|").map(String::from)))
    };
    let [all, _] = records(0.0);
    let [train, validation] = records(0.3);
    assert_eq!((train.len(), validation.len(), &train | &validation), (3, 2, all));
}

#[test]
fn id_65536_survives() {
    let folder = tempfile::tempdir().unwrap();
    for (count, out) in [(65_536, "narrow"), (65_537, "wide")] {
        let text: String = ('\u{1}'..).take(count).collect();
        fs::write(folder.path().join("a.txt"), text).unwrap();
        prepare(&folder, json!({"train": "a.txt", "validation": 0}), Make(CHAR), out).unwrap();
        let shards = Shards::open(&folder.path().join(out)).unwrap();
        assert!(shards.splits[0].to_vec() == Vec::from_iter(0..count as i32));
    }
}

#[test]
fn shards_of_any_size_hold_the_same_and_damage_is_refused() {
    for random in (0..12).map(Random::new) {
        let folder = tempfile::tempdir().unwrap();
        let len = 1 + random.below(0, 20);
        let flags = Vec::from_iter((0..len).map(|i| random.below(i, 4) as u8));
        let mut writer = Writer::new(folder.path(), 99, 5 + random.below(1, 5) as usize, false);
        for part in Vec::from_iter(0..len as u32).chunks(1 + random.below(2, 9) as usize) {
            let flags = part.iter().map(|&id| flags[id as usize]).collect();
            writer.write(0, &FlaggedTokens { ids: part.into(), flags }).unwrap();
        }
        writer.finish(&TextFiles::default(), Default::default()).unwrap();
        let [tokens, none] = Shards::open(folder.path()).unwrap().splits;
        let mut read = vec![9; flags.len()];
        tokens.copy_flags_to(0, &mut read).unwrap();
        assert_eq!((tokens.to_vec(), read, none.len()), (Vec::from_iter(0..len as i32), flags, 0));
        drop(tokens);
        for name in [MANIFEST, "train-00000.bin", "train-00000.marks"] {
            let path = folder.path().join(name);
            let bytes = fs::read(folder.path().join(name)).unwrap();
            fs::write(&path, &bytes[..random.below(3, bytes.len() as u64 - 1) as usize]).unwrap();
            let error = Shards::open(folder.path()).map(drop).unwrap_err();
            assert!(format!("{error:#}").contains(name), "{error:#}");
            fs::write(path, bytes).unwrap();
        }
    }
}

/// The sample is never regenerated.
#[test]
fn tokens_of_version_1_are_read() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats/version-1-tokens");
    let corpus = load(&folder(), json!({"train": sample}), Make(CHAR)).unwrap().0;
    assert_eq!(
        [&corpus.train, &corpus.validation].map(|tokens| shown(tokens, &corpus)),
        ["ab\n|[a]b\n|", "[b]a\n|"]
    );
}
