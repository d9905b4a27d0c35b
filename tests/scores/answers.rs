//! `mila eval --generate`

use crate::base::{INSTRUCT, TUNE};
use crate::*;

#[test]
fn labels_have_their_accuracy_and_their_confusions() {
    let scratch = tickets();
    succeed(&scratch, "train route.json --out run");
    assert_eq!(object(&scratch, "eval run --data tickets.csv --generate")["accuracy"], 1.0);

    // The model goes by the first letter, so it gets these three wrong.
    let rows = "xa ,billing\nxb ,billing\nya ,billing\nyb ,billing\nza ,billing\nyc , sales \nyd ,sales\n";
    scratch.write("test.csv", format!("body,queue\n{rows}"));
    let found = object(&scratch, "eval run --data test.csv --generate --wrong wrong.jsonl");
    assert_eq!((number(&found["accuracy"]), &found["records"]), (4.0 / 7.0, &json!(7)));
    let labels = json!([
        {"label": "billing", "records": 5, "accuracy": 0.4, "confused_with": [["sales", 2], ["repairs", 1]]},
        {"label": "sales", "records": 2, "accuracy": 1.0, "confused_with": []}
    ]);
    assert_eq!(found["labels"], labels);
    let wrong = read_lines(&scratch, "wrong.jsonl");
    let first = json!({"place": "test.csv: row 4", "record": {"body": "ya ", "queue": "billing"}, "expected": "billing", "answer": "sales"});
    assert_eq!((wrong.len(), &wrong[0]), (3, &first));
    assert_says(
        &succeed(&scratch, "eval run --data test.csv --generate").stdout,
        r#"40.0%  "sales" 2, "repairs" 1"#,
    );

    scratch.write("gap.csv", "id,body,queue\n1,xa ,billing\n2,xb ,\n");
    let said = succeed(&scratch, "eval run --data gap.csv --generate").stderr;
    assert_says(&said, "skipped 1 records");
    assert_says(&said, "unused keys: id");

    // Prepared tokens, other columns, and a pattern for a part of the answer.
    succeed(&scratch, "prepare route.json --data test.csv --set data.validation=0 --out tokens");
    assert_eq!(object(&scratch, "eval run --data tokens --generate"), found);
    scratch.write("other.jsonl", lines([json!({"prompt": "xa ", "completion": "bills"})]));
    assert_eq!(object(&scratch, "eval run --data other.jsonl --generate")["accuracy"], 0.0);
    assert_eq!(object(&scratch, "eval run --data other.jsonl --generate --match ^(bil)l")["accuracy"], 1.0);
    assert_says(
        &succeed(&scratch, "eval run --data test.csv --generate --max-tokens 6").stderr,
        "3 answers did not end",
    );

    for (flags, expected) in [
        ("--data text.txt --generate", "has no records"),
        ("--data test.csv --generate --match number", "row 2: its own answer has no match"),
        ("--data test.csv --generate --match (", "regular expression"),
        ("--data test.csv --generate --field body", "no prompt"),
        ("--data test.csv --wrong more.jsonl", "add `--generate`"),
    ] {
        assert_says(&fail(&scratch, &format!("eval run {flags}")), expected);
    }
}

#[test]
fn a_chat_is_asked_its_last_turn_and_worked_sums_match_by_their_number() {
    let scratch = INSTRUCT.scratch();
    let sum = |question, answer| json!({"question": question, "answer": answer});
    scratch.write("learnt.jsonl", lines([sum("a", "It is 1,200.0"), sum("b", "It is 7")]));
    let everything = "--set model.lora=null --set data.validation=0 --set train.optimizer.lr=0.01";
    succeed(&scratch, &format!("{TUNE} {everything} --set train.epochs=80 --data learnt.jsonl --out run"));

    scratch
        .write("sums.jsonl", lines([sum("a", "3 * 400 = 1200\n#### 1200"), sum("b", "It is 7 + 1\n#### 8")]));
    assert_eq!(object(&scratch, "eval run --data sums.jsonl --generate")["accuracy"], 0.5);
    assert_eq!(object(&scratch, "eval run --data sums.jsonl --generate --match whole")["accuracy"], 0.0);
    let turns = [("user", "b"), ("assistant", "<think>so</think> It is 7")]
        .map(|(role, content)| json!({"role": role, "content": content}));
    scratch.write("chat.jsonl", lines([json!({"messages": turns})]));
    assert_eq!(object(&scratch, "eval run --data chat.jsonl --generate")["accuracy"], 1.0);
}
