//! The example's objective under kills and signals. The process that trains is this test binary, run again.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use mila::{Config, Random, TrainOptions};

use crate::common::cpu;
use crate::common::runs::Scratch;
use crate::{FOCAL, register_focal};

const ENDLESS: [&str; 3] = ["train.steps=1000000", "train.checkpoint_every=2", "report.sample_tokens=0"];

#[test]
#[ignore = "the other tests of this file run it as their child"]
fn child() -> mila::Result<()> {
    if std::env::var_os("MILA_TEST_CHILD").is_none() {
        return Ok(());
    }
    register_focal();
    let mut options = TrainOptions::default();
    options.out = Some("run".into());
    options.resume = true;
    options.catch_signals = true;
    let config = Config::load("tiny.json", &[&FOCAL[..], &ENDLESS].concat())?;
    assert!(mila::train(&config, &options, &cpu(), |_| {})?.interrupted);
    Ok(())
}

fn logged(scratch: &Scratch) -> usize {
    let log = std::fs::read(scratch.path("run/metrics.jsonl")).unwrap_or_default();
    log.iter().filter(|&&byte| byte == b'\n').count()
}

/// Starts the child, and waits until its log has grown by `steps`, or it has ended.
fn start(scratch: &Scratch, steps: usize) -> std::io::Result<Child> {
    let wanted = logged(scratch) + steps;
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["processes::child", "--exact", "--ignored"]).env("MILA_TEST_CHILD", "1");
    let mut child =
        command.current_dir(scratch.path("")).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    while logged(scratch) < wanted && child.try_wait()?.is_none() {
        sleep(Duration::from_micros(200));
    }
    Ok(child)
}

#[test]
fn kills_change_no_bit_and_a_signal_saves() -> mila::Result<()> {
    let scratch = Scratch::new();
    for attempt in 0..8 {
        let mut child = start(&scratch, 1 + Random::new(8).below(attempt, 4) as usize)?;
        child.kill()?;
        assert_eq!(child.wait()?.code(), None, "the child ended by itself");
    }
    let mut child = start(&scratch, 3)?;
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status()?.success());
    assert!(child.wait()?.success());

    register_focal();
    scratch.resume("whole", &[&FOCAL[..], &ENDLESS].concat(), Some(logged(&scratch) as u64))?;
    scratch.assert_same_run("run", "whole");
    Ok(())
}
