//! `mila bench`

mod decode;
mod train;

use anyhow::Result;
use clap::Subcommand;
use mila_core::Device;

use super::output::Output;

#[derive(Subcommand)]
pub(super) enum Bench {
    /// Time training steps on random tokens, and each operation within them
    Train(train::Train),
    /// Time prefill and decoding, against the memory's bandwidth
    Decode(decode::Decode),
}

impl Bench {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        match self {
            Self::Train(command) => command.run(device, output),
            Self::Decode(command) => command.run(device, output),
        }
    }
}
