//! `mila generate --prompts`

use std::process::Stdio;

use crate::base::{INSTRUCT, PLAIN};
use crate::*;

#[test]
fn each_record_gets_what_its_prompt_gets_alone_in_order() {
    let scratch = PLAIN.scratch();
    let prompts = Vec::from_iter((0..150).map(|index| format!("same-start-{}", word(index, 12))));
    scratch.write(
        "table.jsonl",
        lines(prompts.iter().enumerate().map(|(id, prompt)| json!({"id": id, "prompt": prompt}))),
    );
    // Many tokens end a sequence, so that they finish out of order.
    let ends = String::from_iter((0..272).step_by(9).map(|id| format!(" --end-token {id}")));
    let flags = format!("--max-tokens 12 --seed 5 --temperature 0.5{ends}");
    let found = objects(&scratch, &format!("generate base --prompts table.jsonl {flags}"));
    let typed = String::from_iter(prompts.iter().map(|prompt| format!(" --prompt {prompt}")));
    let alone = objects(&scratch, &format!("generate base {typed} {flags}"));
    assert_eq!(found.len(), 150);
    assert!(["eos", "length"].iter().all(|finish| found.iter().any(|line| line["finish"] == *finish)));
    for (id, (found, alone)) in found.iter().zip(alone).enumerate() {
        assert_eq!((&found["id"], &found["prompt"]), (&json!(id), &json!(prompts[id])));
        for key in ["text", "ids", "logprobs", "finish"] {
            assert_eq!(found[key], alone[key], "{id}");
        }
    }
}

#[test]
fn a_record_keeps_its_own_fields_as_they_were_written() {
    let scratch = PLAIN.scratch();
    let own = r#"{"text":"ab","price":1.50,"rate":1e-05,"id":123456789012345678901234,"tags":[null,{"a":true}],"finish":"oak""#;
    scratch.write("table.jsonl", format!("{own}}}\n"));
    let said = succeed(&scratch, "generate base --prompts table.jsonl --max-tokens 0");
    assert_eq!(said.stdout, format!("{own},\"generated_text\":\"\",\"generated_finish\":\"length\"}}\n"));
    assert_says(&said.stderr, "`generated_text`");

    // With no seed, equal prompts get different samples.
    scratch.write("lines.txt", "a, b\r\n\r\na, b\r\n");
    let found = objects(&scratch, "generate base --prompts lines.txt --max-tokens 12 --ignore-eos");
    assert!(found.len() == 2 && found[0]["prompt"] == "a, b" && found[0]["ids"] != found[1]["ids"]);
}

#[test]
fn a_prompt_is_read_as_training_reads_it() {
    let scratch = INSTRUCT.scratch();
    let ids = |name: &str, contents: String, more: &str| {
        scratch.write(name, contents);
        object(&scratch, &format!("generate base --prompts {name} --max-tokens 4 --temperature 0 {more}"))["logprobs"].take()
    };
    let rendered = "<|im_start|>user\nhi, you<|im_end|>\n<|im_start|>assistant\n";
    let expected = ids("a.jsonl", lines([json!({"prompt": rendered})]), "");
    let asked = json!({"role": "user", "content": "hi, you"});
    for record in [
        json!({"question": "hi, you"}),
        json!({"instruction": "hi, you", "input": "", "output": "ignored"}),
        json!({"prompt": "hi, you", "response": "ignored"}),
        json!({"messages": [asked]}),
        json!({"messages": [asked, {"role": "assistant", "content": "ignored"}]}),
        json!({"prompt": [asked], "chosen": "a", "rejected": "b"}),
    ] {
        assert_eq!(ids("b.jsonl", lines([record.clone()]), ""), expected, "{record}");
    }
    assert_eq!(ids("c.csv", "question\nhi, you\n".into(), ""), expected);
    assert_eq!(ids("d.txt", "hi, you".into(), "--set data.columns.user=prompt"), expected);
    assert_ne!(ids("d.txt", "hi, you".into(), ""), expected);
}

#[test]
fn a_run_asks_by_its_own_columns_and_a_fault_stops_it_before_any_work() {
    let scratch = tickets();
    succeed(&scratch, "train route.json --out run");
    let mut piped = command(&scratch, "generate run --prompts /dev/stdin --temperature 0");
    let mut child = piped.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(&mut child.stdin.take().unwrap(), b"id,body\n7,zb \n8,xa \n").unwrap();
    let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    let expected = [("7", "zb ", "repairs"), ("8", "xa ", "billing")];
    assert_eq!(
        printed,
        lines(
            expected.map(|(id, body, text)| json!({"id": id, "body": body, "text": text, "finish": "eos"}))
        )
    );

    for (last, expected) in
        [(json!({"prompt": "a".repeat(49)}), "context of 48"), (json!({"note": "a"}), "data.columns.prompt")]
    {
        scratch.write("bad.jsonl", lines([json!({"prompt": "xa "}), last]));
        let said = outcome(&mut command(&scratch, "generate run --prompts bad.jsonl"));
        assert_eq!((said.status, &*said.stdout), (Some(1), ""));
        assert_says(&said.stderr, "bad.jsonl: line 2");
        assert_says(&said.stderr, expected);
    }
}
