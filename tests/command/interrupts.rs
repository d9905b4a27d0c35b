//! A command that is stopped while it writes leaves nothing in the way of the next try.

use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};

use serde_json::json;

use crate::common::runs::TEXT;
use crate::memory::resize;
use crate::*;

fn has_draft(scratch: &Scratch, folder: &str) -> bool {
    let entries = walkdir::WalkDir::new(scratch.path(folder)).into_iter().flatten();
    entries.into_iter().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b".mila-draft"))
}

/// Sends `signal` once there is a draft under `folder`. It says whether that ended the process.
fn stop_at_a_draft(mut child: Child, scratch: &Scratch, folder: &str, signal: i32) -> bool {
    while !has_draft(scratch, folder) {
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success());
            return false;
        }
    }
    // SAFETY: it takes only numbers, and the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, signal) };
    child.wait().unwrap().signal() == Some(signal)
}

#[test]
fn an_export_or_a_preparation_that_is_stopped_leaves_nothing_and_can_be_tried_again() {
    let scratch = Scratch::new();
    scratch.train("run", &["tokenizer=byte", "model.block.mlp.activation=gelu_tanh"]).unwrap();
    resize(&scratch, "large", json!({"width": 512, "layers": 8})).unwrap();
    scratch.write("long.txt", TEXT.repeat(60_000));
    let table = [
        ("export large --format hf --out place/out", libc::SIGINT),
        ("export large --format mila --out place", libc::SIGTERM),
        ("export large --out place/new/out.gguf", libc::SIGINT),
        ("export large --format hf --out place", libc::SIGKILL),
        ("prepare tiny.json --data long.txt --out place/out", libc::SIGINT),
        ("prepare tiny.json --data long.txt --out place", libc::SIGINT),
        ("prepare tiny.json --data long.txt --out place/out", libc::SIGKILL),
    ];
    for (line, signal) in table {
        // On a busy machine, the command may finish before the signal comes.
        let is_stopped_midway = |_| {
            drop(fs::remove_dir_all(scratch.path("place")));
            fs::create_dir(scratch.path("place")).unwrap();
            let child = command(&scratch, line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            stop_at_a_draft(child, &scratch, "place", signal)
                && scratch.list("place").iter().all(|name| name.starts_with('.'))
        };
        assert!((0..20).any(is_stopped_midway), "{line}");
        assert!(signal == libc::SIGKILL || scratch.list("place").is_empty(), "{line}");
        succeed(&scratch, line);
        assert!(!has_draft(&scratch, "place"), "{line}");
    }
}

#[test]
fn the_copy_of_a_pipe_is_gone_after_ctrl_c() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("temporary")).unwrap();
    for line in ["prepare tiny.json --data /dev/stdin", "train tiny.json --data /dev/stdin"] {
        let mut command = command(&scratch, line);
        let mut child =
            command.env("TMPDIR", scratch.path("temporary")).stdin(Stdio::piped()).spawn().unwrap();
        let mut pipe = child.stdin.take().unwrap();
        pipe.write_all(TEXT.repeat(4000).as_bytes()).unwrap();
        assert!(stop_at_a_draft(child, &scratch, "temporary", libc::SIGINT));
        assert!(scratch.list("temporary").is_empty(), "{line}");
    }
}
