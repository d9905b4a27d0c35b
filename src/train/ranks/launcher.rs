//! Noticing that this process is one of several.

use std::fmt;

/// Where Open MPI, MPICH and its kin, and `srun` put the size of the job. `mpirun` goes first, as it may itself run
/// under Slurm. `SLURM_NTASKS` would not do: a batch script's one process has it too.
const VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

#[derive(Clone, Copy)]
pub(super) struct Launcher {
    variable: &'static str,
    pub count: usize,
}

/// What started this process together with others, going by the variables that `lookup` gives.
pub(super) fn find(lookup: impl Fn(&str) -> Option<String>) -> Option<Launcher> {
    let read = |variable| Some(Launcher { variable, count: lookup(variable)?.parse().ok()? });
    VARIABLES.into_iter().find_map(read).filter(|launcher| launcher.count > 1)
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranks, as {} says", self.count, self.variable)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_innermost_launcher_gives_the_count() {
        let table = [
            ("", None),
            ("OMPI_COMM_WORLD_SIZE=2", Some(2)),
            ("PMI_SIZE=3", Some(3)),
            ("SLURM_NTASKS=8", None),
            ("SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4", Some(4)),
            ("SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1", None),
            ("PMI_SIZE= SLURM_STEP_NUM_TASKS=5", Some(5)),
        ];
        for (variables, count) in table {
            let lookup = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=').map(String::from))
            };
            assert_eq!(super::find(lookup).map(|launcher| launcher.count), count, "{variables}");
        }
    }
}
