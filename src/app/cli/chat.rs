//! `mila chat`

use std::fs::File;
use std::io::{BufRead, IsTerminal, Write, stdin};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mila_core::Device;
use serde_json::json;
use signal_hook::consts::SIGINT;

use super::Weights;
use super::output::{Output, note, print};
use super::sampling::{Cache, ConstraintFlags, SamplingFlags, Speculation};
use crate::infer::{Bounds, EngineOptions, Finish, Reply, Sampling};
use crate::tokenizer::Message;

#[derive(Args)]
pub(super) struct Chat {
    /// A model with a chat template: a folder, a GGUF file or a hub name
    model: PathBuf,
    /// The system message [default: the template's own]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Add each turn to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    constraint: ConstraintFlags,
    #[command(flatten)]
    speculation: Speculation,
}

impl Chat {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        ensure!(!output.json, "`chat` prints no JSON; `--log FILE` writes it");
        let open = |path: &PathBuf| {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("can't write {}", path.display()))
        };
        let mut log = self.log.as_ref().map(open).transpose()?;
        let model = self.speculation.open(&self.model, &self.weights, device)?;
        let constraint = self.constraint.compile(&model)?;
        let sampling =
            Sampling { constraint, ..self.sampling.resolve(model.sampling(Sampling::for_chat())?) };
        sampling.check(Bounds::of(&model))?;
        let options = EngineOptions {
            cache: self.cache.cache,
            draft_tokens: self.speculation.draft_tokens,
            ..EngineOptions::default()
        };
        let mut chat = crate::infer::Chat::new(model, &options)?;
        let opening = Vec::from_iter(self.system.map(|text| Message::new("system", text)));
        chat.messages_mut().clone_from(&opening);

        let interrupted = Arc::new(AtomicBool::new(false));
        let is_typed = stdin().is_terminal();
        // A second Ctrl-C that finds the first unanswered, as between replies, ends the process.
        signal_hook::flag::register_conditional_default(SIGINT, interrupted.clone())?;
        signal_hook::flag::register(SIGINT, interrupted.clone())?;
        if is_typed {
            note("Ctrl-C ends a reply, /reset forgets the conversation, and /exit or Ctrl-D leaves.");
        }
        while let Some(line) = read_line(is_typed)? {
            match line.trim() {
                "" => {}
                "/exit" => break,
                "/reset" => chat.messages_mut().clone_from(&opening),
                text => {
                    interrupted.store(false, SeqCst);
                    let mut printed = Ok(());
                    let reply = chat.say(text, &sampling, |piece| {
                        printed = print(piece);
                        if printed.is_err() || interrupted.swap(false, SeqCst) {
                            return ControlFlow::Break(());
                        }
                        ControlFlow::Continue(())
                    });
                    printed?;
                    match reply {
                        Ok(reply) => end_turn(&reply, chat.messages(), log.as_mut())?,
                        // One bad message must not cost the conversation.
                        Err(error) if is_typed => note(&format!("error: {error:#}")),
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }
}

fn read_line(is_typed: bool) -> Result<Option<String>> {
    if is_typed {
        print("\n> ")?;
    }
    let mut line = Vec::new();
    let read = stdin().lock().read_until(b'\n', &mut line)?;
    Ok((read > 0).then(|| String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').to_owned()))
}

fn end_turn(reply: &Reply, messages: &[Message], log: Option<&mut File>) -> Result<()> {
    print("\n")?;
    if reply.forgotten > 0 {
        note(&format!("the context was full, so the oldest {} messages were dropped", reply.forgotten));
    }
    match reply.finish {
        Finish::Length => note("the reply was cut at `--max-tokens`"),
        Finish::Context => note("the reply was cut at the end of the model's context"),
        _ => {}
    }
    let Some(log) = log else { return Ok(()) };
    let Reply { finish, prompt_ids, reused, .. } = reply;
    let line = json!({"messages": messages, "finish": finish, "prompt_ids": prompt_ids, "reused": reused});
    log.write_all(format!("{line}\n").as_bytes()).context("can't write the log")
}
