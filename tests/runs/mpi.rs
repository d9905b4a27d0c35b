//! The command under Open MPI's `mpirun`, on loopback.

use std::process::Command;

use crate::command::{ENDLESS, complaint, logged, signal, start, succeed, summary, train};
use crate::common::ranks::assert_follows;
use crate::common::runs::Scratch;

/// Each rank leaves its process id in `rank-N`.
fn mpirun(scratch: &Scratch, ranks: usize, line: &str) -> Command {
    scratch.write("rank.sh", "echo $$ > rank-$OMPI_COMM_WORLD_RANK; exec \"$@\"");
    let mut command =
        train(scratch, &format!("mpirun -np {ranks} --oversubscribe --bind-to none sh rank.sh"), line);
    // TCP rather than shared memory, as between machines. The ranks may outnumber the cores, and CI may be root.
    let settings = [
        ("pml", "ob1"),
        ("btl", "self,tcp"),
        ("btl_tcp_if_include", "lo"),
        ("oob_tcp_if_include", "lo"),
        ("mpi_yield_when_idle", "1"),
    ];
    command.envs(settings.map(|(name, value)| (format!("OMPI_MCA_{name}"), value)));
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    // Jobs that start together would race to make the same folder for their sessions.
    command.env("TMPDIR", scratch.path(""));
    command
}

fn process(scratch: &Scratch, rank: usize) -> u32 {
    String::from_utf8(scratch.read(&format!("rank-{rank}"))).unwrap().trim().parse().unwrap()
}

#[test]
fn two_ranks_follow_one_process_and_three_can_take_over() {
    let scratch = Scratch::new();
    succeed(&mut train(&scratch, "", "--out alone"));
    assert_eq!(succeed(&mut mpirun(&scratch, 2, "--out two"))["steps"], 30);
    assert_follows(&scratch, "two", "alone");
    succeed(&mut mpirun(&scratch, 2, "--out mixed --stop-after 11"));
    succeed(&mut mpirun(&scratch, 3, "--out mixed"));
    assert_follows(&scratch, "mixed", "alone");
}

#[test]
fn a_rank_that_dies_or_falls_silent_ends_the_job_with_an_error() {
    let scratch = Scratch::new();
    let line = format!("{ENDLESS} --set train.checkpoint_every=2");
    for (name, rank) in [("KILL", 1), ("STOP", 1), ("STOP", 0)] {
        let mut command = mpirun(&scratch, 2, &format!("{line} --out run"));
        let job = start(command.env("MILA_RANK_TIMEOUT", "3"), &scratch, 5);
        signal(name, process(&scratch, rank));
        let errors = complaint(job.wait_with_output().unwrap());
        assert!(name == "KILL" || errors.contains("a rank is lost"), "{errors}");
    }
    let end = logged(&scratch) + 1;
    for out in ["run", "whole"] {
        succeed(&mut mpirun(&scratch, 2, &format!("{ENDLESS} --out {out} --stop-after {end}")));
    }
    scratch.assert_same_run("run", "whole");
}

#[test]
fn a_signal_to_mpirun_or_to_one_rank_saves_and_stops() {
    let scratch = Scratch::new();
    for (name, rank, status) in [("USR1", None, 138), ("TERM", Some(1), 143)] {
        let job = start(&mut mpirun(&scratch, 2, &format!("{ENDLESS} --out run")), &scratch, 3);
        signal(name, rank.map_or(job.id(), |rank| process(&scratch, rank)));
        assert_eq!(summary(job.wait_with_output().unwrap(), status)["steps"], logged(&scratch));
        assert_eq!(scratch.list("run/checkpoints").pop(), Some(format!("step-{:08}", logged(&scratch))));
    }
}

#[test]
fn bad_input_ends_the_job_with_one_message() {
    let scratch = Scratch::new();
    let errors = complaint(mpirun(&scratch, 2, "--out run --data missing.txt").output().unwrap());
    assert_eq!(
        errors.lines().filter(|line| line.starts_with("error") && line.contains("missing.txt")).count(),
        1
    );
    let errors =
        complaint(mpirun(&scratch, 2, "--out run").env("MILA_RANK_TIMEOUT", "soon").output().unwrap());
    assert!(errors.contains("MILA_RANK_TIMEOUT must be") && !scratch.path("run").exists(), "{errors}");
}
