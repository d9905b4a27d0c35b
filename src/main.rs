//! The `mila` command.

fn main() -> std::process::ExitCode {
    mila::cli::main()
}
