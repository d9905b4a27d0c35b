//! The command under kills, signals and a full disk.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use mila::Random;
use serde_json::Value;

use crate::BUSY;
use crate::common::runs::Scratch;

/// Longer than any test waits for.
pub const ENDLESS: &str = "--set train.steps=1000000";

/// Trains the busy model in `scratch`, started through `launcher`. Both that and `line` are cut at spaces.
pub fn train(scratch: &Scratch, launcher: &str, line: &str) -> Command {
    let mut words = launcher.split_whitespace().chain([env!("CARGO_BIN_EXE_mila")]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["train", "tiny.json", "--resume", "--json", "--device=cpu", "--threads=1"]);
    command.args(BUSY.iter().flat_map(|change| ["--set", change])).args(line.split_whitespace());
    command.current_dir(scratch.path("")).env("MILA_CACHE", scratch.path("cache"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// What a command that ended with `status` printed.
#[track_caller]
pub fn summary(output: Output, status: i32) -> Value {
    assert_eq!(output.status.code(), Some(status), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Value {
    summary(command.output().unwrap(), 0)
}

/// What a command that failed said.
#[track_caller]
pub fn complaint(output: Output) -> String {
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{errors}");
    errors
}

pub fn logged(scratch: &Scratch) -> usize {
    let log = std::fs::read(scratch.path("run/metrics.jsonl")).unwrap_or_default();
    log.iter().filter(|&&byte| byte == b'\n').count()
}

/// Starts `command`, and waits until the log of `run` has grown by `steps`, or the command has ended.
pub fn start(command: &mut Command, scratch: &Scratch, steps: usize) -> Child {
    let wanted = logged(scratch) + steps;
    let mut child = command.spawn().unwrap();
    while logged(scratch) < wanted && child.try_wait().unwrap().is_none() {
        sleep(Duration::from_micros(200));
    }
    child
}

pub fn signal(name: &str, process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().unwrap().success());
}

/// With a save at every other step, kills land in saves as well as in steps and in the start-up.
#[test]
fn fifty_kills_at_random_moments_change_no_bit() {
    let scratch = Scratch::new();
    let random = Random::new(50);
    let mut kills = 0;
    let run = format!("{ENDLESS} --out run --set train.checkpoint_every=2 --set train.keep_checkpoints=1");
    for attempt in 0.. {
        let steps = random.below(attempt, 5) as usize;
        let random = random.fork(attempt);
        // The stop only keeps the run short if this thread is held up.
        let line = format!("{run} --stop-after {}", logged(&scratch) + 20);
        let mut child = start(&mut train(&scratch, "", &line), &scratch, steps);
        sleep(Duration::from_micros(random.below(0, 12_000)));
        child.kill().unwrap();
        let Output { status, stderr, .. } = child.wait_with_output().unwrap();
        let errors = String::from_utf8(stderr).unwrap();
        assert!((status.success() || status.signal() == Some(9)) && !errors.contains("warning"), "{errors}");
        kills += usize::from(!status.success());
        if kills == 50 {
            break;
        }
    }
    let end = format!("--stop-after {}", logged(&scratch) + 3);
    assert!(logged(&scratch) > 50);
    succeed(&mut train(&scratch, "", &format!("{run} {end}")));
    succeed(&mut train(&scratch, "", &format!("{ENDLESS} --out whole {end}")));
    scratch.assert_same_run("run", "whole");
    assert_eq!(scratch.list("run"), scratch.list("whole"));
    assert!(scratch.read("run/samples.jsonl") == scratch.read("whole/samples.jsonl"));
    assert!(scratch.list("run/checkpoints").len() <= 2);
}

#[test]
fn a_signal_saves_and_stops() {
    let scratch = Scratch::new();
    let mut steps = 0;
    let user = if cfg!(target_os = "linux") { 10 } else { 30 };
    for (name, number) in [("INT", 2), ("TERM", 15), ("USR1", user)] {
        let child = start(&mut train(&scratch, "", &format!("{ENDLESS} --out run")), &scratch, 3);
        signal(name, child.id());
        let summary = summary(child.wait_with_output().unwrap(), 128 + number);
        steps = logged(&scratch);
        assert!(summary["steps"] == steps && summary["interrupted"] == true, "{summary}");
        assert_eq!(scratch.list("run/checkpoints").pop(), Some(format!("step-{steps:08}")));
    }
    succeed(&mut train(&scratch, "", &format!("{ENDLESS} --out whole --stop-after {steps}")));
    scratch.assert_same_run("run", "whole");
}

/// A limit on the size of files makes writes fail as a full disk does: here in each of a checkpoint's large files
/// in turn, and in the log.
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let scratch = Scratch::new();
    let line = "--set train.checkpoint_every=3 --set train.keep_checkpoints=1";
    let train = |launcher: &str, more: &str| {
        train(&scratch, launcher, &format!("{line} --set train.eval_every=0 {more}"))
    };
    succeed(&mut train("", "--out whole"));
    scratch.write("limited.sh", "trap '' XFSZ; ulimit -f $1; shift; exec \"$@\"");
    let blocks = |name: &str| scratch.read(&format!("whole/{name}")).len() / 512;
    let [weights, state] = ["model", "optimizer"]
        .map(|name| blocks(&format!("checkpoints/step-00000030/{name}.safetensors")) - 1);
    for (limit, stop, file) in [
        (weights, 3, "/model.safetensors"),
        (state, 6, "/optimizer.safetensors"),
        (blocks("metrics.jsonl") * 3 / 4, 27, "metrics.jsonl"),
    ] {
        succeed(&mut train("", &format!("--out run --stop-after {stop}")));
        let errors = complaint(train(&format!("sh limited.sh {limit}"), "--out run").output().unwrap());
        assert!(errors.contains(file) && errors.contains("too large"), "{errors}");
        assert_eq!(scratch.list("run/checkpoints"), [format!("step-{stop:08}")]);
    }
    succeed(&mut train("", "--out run"));
    scratch.assert_same_run("run", "whole");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_rank_of_several() {
    let scratch = Scratch::new();
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let errors = complaint(train(&scratch, "", "--out run").env(variable, "2").output().unwrap());
        assert!(errors.contains(variable) && errors.contains("--features mpi"), "{errors}");
    }
    assert!(!scratch.path("run").exists());
    succeed(train(&scratch, "", "--out run").env("OMPI_COMM_WORLD_SIZE", "1"));
}
