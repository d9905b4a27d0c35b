//! Control characters stay text on a terminal, and stay exact in a pipe.

use std::fs::File;
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use serde_json::json;

use crate::common::runs::TEMPLATE;
use crate::*;

/// It sets the title, goes back over the line, and has the one-character form of `ESC [`.
const HOSTILE: &str = "\x1b]0;t\x07\x08\r\u{9b}2J";
const SPELLED: &str = r"\u{1b}]0;t\u{7}\u{8}\r\u{9b}2J";

/// All that a terminal gets from the command. `@` in `line` stands for [`HOSTILE`].
fn on_a_terminal(scratch: &Scratch, line: &str) -> String {
    let mut screen = 0;
    let mut device = 0;
    // SAFETY: the first two pointers are to integers that it may write, and the others may be null.
    assert_eq!(unsafe { libc::openpty(&mut screen, &mut device, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: both were just opened, and nothing else owns them. The children of other tests inherit no clone.
    let [screen, device] =
        [screen, device].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }.try_clone().unwrap());
    let mut child = command(scratch, "")
        .args(line.split(' ').map(|word| word.replace('@', HOSTILE)))
        .stdin(File::open(scratch.path("asked")).unwrap())
        .stdout(device.try_clone().unwrap())
        .stderr(device)
        .spawn()
        .unwrap();
    let mut shown = Vec::new();
    // Linux ends a terminal's output with an error.
    let _ = File::from(screen).read_to_end(&mut shown);
    child.wait().unwrap();
    String::from_utf8(shown).unwrap()
}

#[test]
fn control_characters_stay_text_on_a_terminal() {
    let scratch = Scratch::new();
    scratch.write("text.txt", HOSTILE.repeat(30));
    scratch.write("asked", "t");
    scratch.write("a.jsonl", format!("{}\n", json!({"prompt": HOSTILE, "completion": HOSTILE})).repeat(20));
    let trained = on_a_terminal(&scratch, "train tiny.json --out run --set train.steps=150");
    assert!(trained.split_once("A sample:").unwrap().1.contains(SPELLED), "{trained}");
    // The progress bar has escape sequences of its own.
    assert!(!trained.contains(['\x07', '\x08', '\u{9b}']));
    crate::common::runs::copy_folder(&scratch.path("run"), &scratch.path(HOSTILE));
    scratch.write("run/chat_template.jinja", TEMPLATE.replace("{{ m.role[0] }}:", "").replace("a:", "t"));

    for line in [
        "generate run --prompt ] --temperature 0 --max-tokens 30 --slide",
        "chat run --temperature 0 --max-tokens 5",
        "generate run --prompt @ --max-tokens 0 --slide",
        "generate missing@ --prompt t",
        "inspect tiny.json --set model.@=1",
        "train tiny.json --data missing@",
        "prepare tiny.json --data a.jsonl --show 1 --set tokenizer=byte --set train.sequence=64",
        "report @",
    ] {
        let shown = on_a_terminal(&scratch, line).replace("\x1b[32m⟦", "").replace("⟧\x1b[0m", "");
        assert!(
            shown.contains(r"\u{7}") && !shown.replace("\r\n", "").contains(char::is_control),
            "{line}: {shown:?}"
        );
    }
    let usage = on_a_terminal(&scratch, "doctor @");
    assert!(usage.contains("unexpected argument") && !usage.replace("\r\n", "").contains(char::is_control));

    let generate = "generate run --prompt ] --temperature 0 --max-tokens 30 --slide";
    let piped = succeed(&scratch, generate).stdout;
    assert!(piped.contains(HOSTILE), "{piped:?}");
    let shown = on_a_terminal(&scratch, &format!("{generate} --json"));
    assert!(!shown.trim_end().contains(char::is_control));
    assert_eq!(json_lines(&shown)[0]["text"], piped[1..piped.len() - 1]);
}
