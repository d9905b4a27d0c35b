//! Which files of a folder or a glob are read.

use super::*;

const PEM: &str =
    "-----BEGIN OPENSSH PRIVATE KEY-----\nAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA\n";
const OURS: &str = r#"{"format_version": 1, "model": {}, "train": {}}"#;

/// A folder with these files. Contents that start with `-> ` make a link.
fn tree(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match contents.strip_prefix("-> ") {
            #[cfg(unix)]
            Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            _ => fs::write(path, contents).unwrap(),
        }
    }
    folder
}

/// The names of what `source` comes to, and the notes, with the folder's own path taken out of both.
fn listed(folder: &TempDir, source: &str, legacy: bool) -> Result<(String, Vec<String>)> {
    let settings = Settings::of(&DataConfig::default(), 1)?.with_legacy(legacy);
    let relative = |text: &str| {
        text.replace('\\', "/").replace(&format!("{}/", folder.path().display()).replace('\\', "/"), "")
    };
    let sources = [DataSource::Path(folder.path().join(source))];
    let mut notes = Vec::new();
    let note = &mut |note: &str| notes.push(relative(note));
    let listing = listing::Listing::of(&sources, listing::Purpose::Training, &settings, note)?;
    let names = Vec::from_iter(listing.inputs.iter().map(|input| relative(&input.name.to_string_lossy())));
    Ok((names.join(" "), notes))
}

#[track_caller]
fn assert_reads(folder: &TempDir, cases: &[(&str, &str)]) {
    for (source, expected) in cases {
        let (names, notes) = listed(folder, source, false).unwrap();
        assert_eq!(names, *expected, "{source}");
        assert!(notes.len() <= 1, "{source}: {notes:?}");
    }
}

fn project() -> Vec<(&'static str, &'static str)> {
    vec![
        ("p/.gitignore", "node_modules\n/target\n*.log\n!keep.log\n[z-a\nprod.env\n"),
        ("p/a.txt", "a"),
        ("p/deploy.pem", "k"),
        ("p/keep.log", "a"),
        ("p/node_modules/m/b.txt", "i"),
        ("p/node_modules/m/c.log", "i"),
        ("p/prod.env", "k"),
        ("p/src/.gitignore", "made.txt\n"),
        ("p/src/b.txt", "a"),
        ("p/src/debug.log", "i"),
        ("p/src/made.txt", "i"),
        ("p/src/target/c.txt", "a"),
        ("p/target/d.txt", "i"),
    ]
}

#[test]
fn what_git_ignores_stays_out_unless_it_is_named() {
    for checkout in [&[("p/.git/HEAD", "")][..], &[]] {
        let folder = tree(&[&project(), checkout].concat());
        let cases = [
            ("p", "p/a.txt p/keep.log p/src/b.txt p/src/target/c.txt"),
            ("p/src", "p/src/b.txt p/src/target/c.txt"),
            ("p/**/*.txt", "p/a.txt p/src/b.txt p/src/target/c.txt"),
            ("*/*/?.txt", "p/src/b.txt"),
            ("p/target", "p/target/d.txt"),
            ("p/node_modules/m", "p/node_modules/m/b.txt p/node_modules/m/c.log"),
            ("p/src/*.log", "p/src/debug.log"),
            ("p/src/made.txt", "p/src/made.txt"),
            ("p/prod.env", "p/prod.env"),
        ];
        assert_reads(&folder, &cases);
        assert_eq!(
            listed(&folder, "p", false).unwrap().1,
            [
                "left out: ignored by git (p/node_modules, p/prod.env, p/src/debug.log and 2 more); keys (p/deploy.pem)"
            ]
        );
        assert_eq!(
            listed(&folder, "p/src/*.txt", false).unwrap().1,
            ["left out: ignored by git (p/src/made.txt)"]
        );
        let refusal = format!("{:#}", listed(&folder, "p/src/m*", false).unwrap_err());
        assert!(refusal.contains("give its own path; left out: ignored by git"), "{refusal}");
    }
}

#[test]
fn a_named_folder_is_read_however_its_checkout_keeps_it_out() {
    for rules in ["data", "data/", "/data/*", "data/**\n!data/README", "*.txt", "*"] {
        let files = [
            (".git/HEAD", ""),
            (".gitignore", rules),
            ("data/README", "r"),
            ("data/a.txt", "a"),
            ("data/b.pem", "k"),
        ];
        assert_reads(&tree(&files), &[("data", "data/README data/a.txt"), ("data/*.txt", "data/a.txt")]);
    }
    // The rules outside a checkout do not reach into it, and its `info/exclude` counts.
    let files = [(".gitignore", "*"), ("p/.git/info/exclude", "b*"), ("p/s/a.txt", "a"), ("p/s/b.txt", "i")];
    assert_reads(&tree(&files), &[("p", "p/s/a.txt"), ("p/s", "p/s/a.txt")]);
}

#[test]
fn keys_and_markup_stay_out_unless_they_are_named() {
    let account = json!({"type": "service_account", "private_key": PEM}).to_string();
    let files = [
        ("d/.env", "k"),
        ("d/ID_RSA", "k"),
        ("d/a.txt", "A key starts with -----BEGIN PRIVATE KEY----- and a page with <html>."),
        ("d/account.json", &account),
        ("d/b.HTML", "<p>"),
        ("d/c.txt", "\n<!DOCTYPE html>"),
        ("d/d.pdf", "%PDF-1.4"),
        ("d/deploy", PEM),
        ("d/e.txt", r"{\rtf1 a}"),
        ("d/f.txt", &format!("{}{PEM}", "log\n".repeat((128 << 10) / 4 - 8))),
        ("d/staging.env", "k"),
    ];
    let folder = tree(&files);
    let cases = [
        ("d", "d/a.txt"),
        ("d/*", "d/a.txt"),
        ("d/*.txt", "d/a.txt"),
        ("d/*.HTML", "d/b.HTML"),
        ("d/d.pdf", "d/d.pdf"),
        ("d/deploy", "d/deploy"),
    ];
    assert_reads(&folder, &cases);
    assert_eq!(
        listed(&folder, "d", false).unwrap().1,
        [
            "left out: keys (d/ID_RSA, d/account.json, d/deploy and 2 more); HTML, RTF or PDF (d/b.HTML, d/c.txt, d/d.pdf and 1 more)"
        ]
    );
    assert!(format!("{:#}", listed(&folder, "d/.e*", false).unwrap_err()).contains("left out: keys"));

    let copies =
        ["k/prod.env.local", "k/prod.env~", "k/env.production", "k/a.key.bak.1", "k/credentials.json.old"];
    let files = [&copies[..], &["k/a.env.js", "k/env", "k/notes.bak"]].concat();
    assert_reads(
        &tree(&Vec::from_iter(files.iter().map(|&name| (name, "a")))),
        &[("k", "k/a.env.js k/env k/notes.bak")],
    );
}

#[test]
fn a_bin_file_is_ids_only_away_from_text() {
    let files = [
        ("text/a.txt", "a"),
        ("text/even.bin", "\x01\x02"),
        ("text/odd.BIN", "\x01"),
        ("text/train_log.bin", "\x01\x02"),
        ("text/training_args.bin", "\x01\x02"),
        ("ids/0.bin", "\x01\x02"),
        ("ids/README.md", "r"),
        ("both/prepare.py", "p"),
        ("both/train.bin", "\x01\x02"),
    ];
    let folder = tree(&files);
    let cases = [
        ("text", "text/a.txt"),
        ("text/e*.bin", "text/even.bin"),
        ("ids", "ids/0.bin"),
        ("both", "both/prepare.py both/train.bin"),
    ];
    assert_reads(&folder, &cases);
    assert!(listed(&folder, "text", false).unwrap().1[0].contains(".bin files among text (text/even.bin, "));
}

#[test]
fn only_runs_and_models_are_left_out() {
    let files = [
        ("d/notes/a.txt", "a"),
        ("d/notes/checkpoints/step-100/b.txt", "b"),
        ("d/run/config.json", OURS),
        ("d/run/c.txt", "c"),
        ("d/export/config.json", "{}"),
        ("d/export/model.safetensors", "\0"),
    ];
    let folder = tree(&files);
    let both = "d/notes/a.txt d/notes/checkpoints/step-100/b.txt";
    assert_reads(
        &folder,
        &[("d", both), ("d/*", both), ("d/**/*.txt", both), ("d/run/*.txt", "d/run/c.txt")],
    );
    assert_eq!(listed(&folder, "d", false).unwrap().1, ["left out: runs and models (d/export, d/run)"]);
}

#[cfg(unix)]
#[test]
fn what_links_lead_to_is_read_once() {
    let files = [
        ("d/.gitignore", "private\n"),
        ("d/a.txt", "-> v1/b.txt"),
        ("d/c.txt", "-> ../far/blob"),
        ("d/d.txt", "-> ../far/blob"),
        ("d/e.txt", "-> ../far/.env"),
        ("d/latest", "-> v1"),
        ("d/private/p.txt", "p"),
        ("d/public", "-> private"),
        ("d/self", "-> self"),
        ("d/v1/b.txt", "b"),
        ("d/v1/up", "-> .."),
        ("far/.env", "k"),
        ("far/blob", "c"),
    ];
    let cases = [("d", "d/c.txt d/v1/b.txt"), ("d/*/*.txt", "d/v1/b.txt"), ("d/l*/b.txt", "d/latest/b.txt")];
    assert_reads(&tree(&files), &cases);

    // Two links from each folder to the next make 2^30 paths.
    let link = |n: usize, name: &str| (format!("{n}/{name}"), format!("-> ../{}", n + 1));
    let links = Vec::from_iter((0..30).flat_map(|n| [link(n, "a"), link(n, "b")]));
    let mut files = Vec::from_iter(links.iter().map(|(name, target)| (&**name, &**target)));
    files.push(("30/x.txt", "x"));
    assert_eq!(listed(&tree(&files), "0", false).unwrap().0, format!("0/{}x.txt", "a/".repeat(30)));
}

#[cfg(unix)]
#[test]
fn a_run_that_began_with_the_release_finds_the_files_that_it_found() {
    let files = [
        ("d/.gitignore", "b.txt\n"),
        ("d/a.bin", "\x01\x02"),
        ("d/b.txt", "b"),
        ("d/c.html", "c"),
        ("d/latest", "-> v1"),
        ("d/notes/checkpoints/step-100/e.txt", "e"),
        ("d/run/config.json", OURS),
        ("d/run/metrics.jsonl", ""),
        ("d/v1/f.txt", "f"),
    ];
    let names = |source| listed(&tree(&files), source, true).unwrap().0;
    assert_eq!(names("d"), "d/a.bin d/b.txt d/c.html d/latest/f.txt d/v1/f.txt");
    assert_eq!(names("d/n*"), "d/notes/checkpoints/step-100/e.txt");
    for key in [("d/prod.env", "k"), ("d/log.txt", PEM)] {
        let refusal = listed(&tree(&[("d/a.txt", "a"), key]), "d", true).unwrap_err().to_string();
        assert!(refusal.contains("is or holds a key"), "{refusal}");
    }
}

#[test]
fn json_that_is_no_records_is_text_only_among_other_text() {
    let files =
        [("d/set.json", r#"{"version": "1.1", "data": [{"title": "a"}]}"#), ("d/README", "r"), ("a.py", "p")];
    let folder = tree(&files);
    assert!(listed(&folder, "d", false).unwrap_err().to_string().contains("does not start with a record"));
    assert_reads(&folder, &[("", "a.py d/README d/set.json")]);
}
