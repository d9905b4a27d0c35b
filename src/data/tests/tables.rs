//! The same records in every container, and the files of a data set's folder.
#![cfg(feature = "tables")]

use std::io::Write;
use std::path::Path;

use mila_core::Random;

use super::records::{load_file, shown};
use super::*;

const TICKETS: &str = "[the \"code\", please;]007$|[two\nlines\twith a tab]NA$|[ café 猫 ]1.50$|[null]TRUE$|";
const CSV: &str = "id,body,queue\n1,\"the \"\"code\"\", please;\",007\n2,\"two\nlines\twith a tab\",NA\n3, café 猫 ,1.50\n4,no answer yet,\n5,null,TRUE\n";

fn mapped() -> Value {
    json!({"validation": 0, "columns": {"prompt": "body", "completion": "queue"}})
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tables").join(name)).unwrap()
}

/// Every cell in quotes.
fn delimited(rows: &[Vec<String>], separator: &str, line_end: &str) -> String {
    let quoted = |cell: &String| format!("\"{}\"", cell.replace('"', "\"\""));
    rows.iter().map(|row| Vec::from_iter(row.iter().map(quoted)).join(separator) + line_end).collect()
}

#[test]
fn every_container_gives_the_same_records() {
    let lines = String::from_utf8(fixture("tickets.jsonl")).unwrap();
    let list: Value = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    let cell =
        |value: &Value| value.as_str().map_or_else(|| value.to_string().replace("null", ""), String::from);
    let mut rows = vec![["ID", " Body", "queue "].map(String::from).to_vec()];
    rows.extend(
        list.as_array().unwrap().iter().map(|row| row.as_object().unwrap().values().map(cell).collect()),
    );
    let utf16 = |text: &str| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(CSV.as_bytes()).unwrap();
    let mut copies: Vec<(&str, Vec<u8>)> = vec![
        ("a.jsonl", lines.clone().into()),
        ("a.jsonl.zst", zstd::encode_all(lines.as_bytes(), 0).unwrap()),
        ("a.json", list.to_string().into()),
        ("a.jsonl", format!("\u{FEFF}{list:#}\n").replace('\n', "\r\n").into()),
        (
            "a.json.zst",
            zstd::encode_all(format!("{:#}", json!({"data": list, "version": 2})).as_bytes(), 0).unwrap(),
        ),
        (
            "a.json",
            list.as_array().unwrap().iter().map(|row| format!("{row:#}\n")).collect::<String>().into(),
        ),
        ("a.csv", CSV.into()),
        ("a.csv", CSV.replacen("id", "", 1).into()),
        ("A.CSV", format!("\u{FEFF}{}", CSV.trim_end().replace('\n', "\r\n")).into()),
        ("a.csv", CSV.replace('\n', "\r").into()),
        ("a.csv.gz", gzip.finish().unwrap()),
        ("a.csv", format!("Tickets of May,,\nExported,today,\n,,\n{CSV},,\n\n").into()),
        ("a.csv", CSV.replace("\n3,", "\n\u{FEFF}id,body,queue\n3,").into()),
        ("a.csv", delimited(&rows, ";", ";;\r\n").into()),
        ("a.csv", format!("sep=;\nTitle\n{}", delimited(&rows, ";", "\n")).into()),
        ("a.csv", delimited(&rows, "\t", "\n").into()),
        ("a.tsv", delimited(&rows, "\t", "\r\n").into()),
        ("a.txt", utf16(&delimited(&rows, "\t", "\r\n"))),
        ("no extension", fixture("tickets-snappy.parquet")),
    ];
    for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"] {
        copies.push(("a.parquet", fixture(&format!("tickets-{codec}.parquet"))));
    }
    for (index, (name, bytes)) in copies.iter().enumerate() {
        for train in [name, "."] {
            let mut data = mapped();
            data["train"] = train.into();
            assert_eq!(load_file(name, bytes, data, BYTE).unwrap()[0], TICKETS, "{index}: {name} as {train}");
        }
    }
    let [lines, parquet] = ["chats.jsonl", "chats-snappy.parquet"]
        .map(|name| load_file(name, &fixture(name), json!({}), BYTE).unwrap());
    assert_eq!(parquet, lines);
}

#[test]
fn a_cell_keeps_its_text() {
    let cases: [(&str, &[u8], Value, &str); 6] = [
        (
            "a.tsv",
            b"prompt\tcompletion\n\"Hi\" she said\t5\" tall\n\"open\tb\n",
            json!({}),
            "[\"Hi\" she said]5\" tall$|[\"open]b$|",
        ),
        ("a.csv", b"text\none, two; three\n\"four\nfive\"\n", json!({}), "one, two; three$|four\nfive$|"),
        ("a.csv", b"prompt, completion\n a, b\n", json!({}), "[ a]b$|"),
        ("a.csv", b"Asked,,Told\nid,prompt,completion\n1,a, b\n", json!({}), "[a] b$|"),
        ("a.csv", b"prompt;completion\na, b, c;1,5\n", json!({}), "[a, b, c]1,5$|"),
        ("a.csv", b"prompt,completion\ncaf\xE9,\x80 5\n", json!({"encoding": "windows-1252"}), "[café]€ 5$|"),
    ];
    for (name, bytes, mut data, expected) in cases {
        data["validation"] = 0.into();
        assert_eq!(load_file(name, bytes, data, BYTE).unwrap()[0], expected);
    }
}

#[test]
fn random_tables_are_read_back_whatever_separates_them() {
    const PIECES: [&str; 10] = ["a", "007", ",", ";", "\t", "\"", "\n", " ", "|", "é"];
    for random in (0..150).map(Random::new) {
        let cell = |key: u64| {
            String::from_iter(
                (0..=random.below(key, 4)).map(|piece| PIECES[random.fork(key).below(piece, 10) as usize]),
            )
        };
        let mut rows = vec![["prompt", "completion"].map(String::from).to_vec()];
        rows.extend((0..=random.below(0, 6)).map(|row| vec![cell(10 + row), cell(20 + row) + "."]));
        let expected = String::from_iter(rows[1..].iter().map(|row| format!("[{}]{}$|", row[0], row[1])));
        let table = delimited(
            &rows,
            [",", ";", "\t"][random.below(1, 3) as usize],
            ["\n", "\r\n"][random.below(2, 2) as usize],
        );
        assert_eq!(
            load_file("a.csv", table.as_bytes(), json!({"validation": 0}), BYTE).unwrap()[0],
            expected
        );
    }
}

#[test]
fn a_broken_table_gives_its_place_and_cause() {
    let parquet = fixture("tickets-none.parquet");
    let cases: [(&str, &[u8], &str); 14] = [
        ("a.csv", b"body,queue\na,b\nc, d,e\n", "row 3 has 3 cells, and the header has 2"),
        ("a.csv", b"body,queue\na\nb,c\n", "row 2 has 1 cells"),
        ("a.csv", b"body,queue\na,b\n\"c,d\ne,f\n", "line 3: a cell opens with a quote"),
        ("a.csv", b"body,queue\n\"Hi\" she said,b\n", "line 2: a cell opens with a quote"),
        ("a.csv", b"body,queue\ncaf\xE9,b\n", "data.encoding=windows-1252"),
        ("a.csv", b",words,team\n0,a b,c\n1,d,e\n", "it has `words`, `team`, but not `"),
        ("a.csv", b"body, queue\na, \"b\"\n", "row 2: a space stands between"),
        ("a.txt", b"\xFF\xFEa\0\t\0b\0\n\0c\0\t\0d\0", "it has `a`, `b`, but not `"),
        ("a.csv", b"body,queue,body\na,b,c\n", "it has `body` twice"),
        (
            "a.csv",
            b"Title\nid;text body;team\n1;a b c;d\n2;e;f\n",
            "it has `id`, `text body`, `team`, but not `",
        ),
        ("a.json", b"[{\"body\": \"a\", \"queue\": \"b\"},\n", "line 2: the file ends within its list"),
        ("a.json", b"[{\"body\": \"a\", \"queue\": \"b\"},\n\n{'body': 1}]", "line 3: it is not valid JSON"),
        (
            "a.json",
            b"{\"a\": [{\"body\": \"a\", \"queue\": \"b\"}], \"b\": [{}]}",
            "save each list as a file",
        ),
        ("a.parquet", &parquet[..parquet.len() - 9], "no Parquet file that mila can read"),
    ];
    for (name, bytes, cause) in cases {
        for train in [name, "."] {
            let mut data = mapped();
            data["train"] = train.into();
            let message = format!("{:#}", load_file(name, bytes, data, BYTE).unwrap_err());
            assert!(message.contains(name) && message.contains(cause), "{message}");
        }
    }
    let misspelt = json!({"columns": {"prompt": "body", "completion": "queue", "weight": "ok"}});
    let message = load_file("a.csv", CSV.as_bytes(), misspelt, BYTE).unwrap_err().to_string();
    assert!(message.contains("the column `ok`, which no record has"), "{message}");
}

#[test]
fn a_damaged_parquet_file_is_read_or_refused() {
    let whole = fixture("chats-snappy.parquet");
    let mut refused = 0;
    for random in (0..300).map(Random::new) {
        let mut bytes = whole.clone();
        bytes[random.below(0, whole.len() as u64) as usize] ^= 1 << random.below(1, 8);
        refused += usize::from(load_file("a.parquet", &bytes, json!({}), BYTE).is_err());
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn the_files_of_a_folder_are_split_by_name() {
    // The files, and those that are trained on, validated on and evaluated on. Each holds its own first letter.
    let cases: [(&[&str], [&str; 3]); 8] = [
        (
            &["a-train.jsonl", "b.valid.jsonl", "c_test.jsonl", "README.md", "info.json", "stray.csv"],
            ["a", "b", "c"],
        ),
        (
            &["a/train-00000-of-00002.csv", "b/train-00001-of-00002.csv", "c/validation-00000.csv"],
            ["ab", "c", "c"],
        ),
        (&["a/train/0.jsonl", "b/dev/0.jsonl", "c/test/0.jsonl"], ["a", "b", "c"]),
        (&["a.jsonl", "b-test.jsonl"], ["a", "", "b"]),
        (&["a-test1.jsonl", "b-test2.jsonl"], ["a", "b", "ab"]),
        (&["a.train.txt", "b.valid.txt", "c.test.txt"], ["a", "b", "c"]),
        (&["a-test.txt", "b-notes.txt", "c-train.py", "d-test.py"], ["abc", "d", "abcd"]),
        (&["a.md", "b.md", "stray.csv"], ["a", "b", "ab"]),
    ];
    for (names, expected) in cases {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            let path = folder.path().join(name);
            let letter = &name[..1];
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let contents = match name.rsplit('.').next().unwrap() {
                _ if *name == "stray.csv" => "item,price\nx,1\n".into(),
                "jsonl" => json!({"text": letter}).to_string(),
                "csv" => format!("text\n{letter}\n"),
                _ if *name == "info.json" => "{\n\"rows\": 3}".into(),
                _ => letter.into(),
            };
            fs::write(path, contents).unwrap();
        }
        let corpus = load(&folder, json!({"train": "."}), Make(BYTE)).unwrap().0;
        let data =
            DataConfig { train: vec![DataSource::Path(folder.path().into())], ..DataConfig::default() };
        let whole = super::read_whole(&data, &corpus.text).unwrap();
        let letters = [&corpus.train, &corpus.validation, &whole]
            .map(|tokens| shown(tokens, &corpus).replace(['$', '|'], ""));
        // Of two records that name no split, either may be drawn.
        let is_drawn = names[0] == "a-test1.jsonl" && letters == ["b", "a", "ab"];
        assert!(letters == expected || is_drawn, "{names:?}: {letters:?}");
    }
}
