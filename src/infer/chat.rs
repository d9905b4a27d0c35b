//! A conversation, whose KV cache is kept from turn to turn.

use std::borrow::BorrowMut;
use std::fmt;
use std::ops::{ControlFlow, Range};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::transcript::Transcript;
use super::{Engine, Finish, Sampling, SequenceId};
use crate::infer::EngineOptions;
use crate::model::LanguageModel;
use crate::tokenizer::{ChatTemplate, Message};

/// A conversation in the model's own chat template. With prefix caching, a turn prefills only its new tokens.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use mila::{Chat, EngineOptions, LanguageModel, Sampling};
///
/// let model = LanguageModel::open("HuggingFaceTB/SmolLM2-135M-Instruct", &mila::default_device()?)?;
/// let mut chat = Chat::new(model, &EngineOptions::default())?;
/// chat.say("What is the capital of France?", &Sampling::greedy(64), |text| {
///     print!("{text}");
///     ControlFlow::Continue(())
/// })?;
/// # Ok::<(), mila::Error>(())
/// ```
pub struct Chat<M = LanguageModel> {
    engine: Engine<M>,
    template: ChatTemplate,
    reply_ends: Vec<u32>,
    messages: Vec<Message>,
    transcript: Transcript,
    /// The last turn's sequence, which stays in the engine so that the next turn can reuse it as a cached prefix.
    last: Option<SequenceId>,
}

impl<M> fmt::Debug for Chat<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("messages", &self.messages).finish_non_exhaustive()
    }
}

/// The model's reply in one turn.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// What the model said.
    pub text: String,
    /// Why the reply ended.
    pub finish: Finish,
    /// The token ids of the conversation before the reply.
    pub prompt_ids: Vec<u32>,
    /// How many of `prompt_ids` were in the KV cache already.
    pub reused: usize,
    /// How many of the oldest messages were dropped to make room in the context.
    pub forgotten: usize,
}

impl LanguageModel {
    /// The token ids of `messages` in the model's chat template, with the generation prompt. A special token that is
    /// spelled out in a message is encoded as plain text.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        ChatTemplate::of(&self.text)?.encode(messages)
    }
}

impl<M: BorrowMut<LanguageModel>> Chat<M> {
    /// An empty conversation. A model without a chat template is refused.
    pub fn new(model: M, options: &EngineOptions) -> Result<Self> {
        let template = ChatTemplate::of(&model.borrow().text)?;
        let reply_ends = model.borrow().reply_ends(&template);
        let engine = Engine::new(model, &EngineOptions { batch: 1, ..*options })?;
        Ok(Self {
            engine,
            template,
            reply_ends,
            messages: Vec::new(),
            transcript: Transcript::default(),
            last: None,
        })
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The conversation, to add a system message, take back a turn or clear it.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        self.transcript.reset();
        &mut self.messages
    }

    /// Adds the user's `text` and the model's reply. After an error the conversation is as it was.
    ///
    /// After each step, `on_text` gets the text that became final, which may be empty. It can cut the reply short.
    pub fn say(
        &mut self,
        text: &str,
        sampling: &Sampling,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let sampling = self.for_turn(sampling);
        self.messages.push(Message::new("user", text));
        let reply = self.reply(&sampling, on_text);
        if reply.is_err() {
            self.messages_mut().pop();
        }
        reply
    }

    /// Answers the last message. The conversation changes only if that succeeds.
    fn reply(
        &mut self,
        sampling: &Sampling,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let (prompt_ids, forgotten) = self.fit(sampling.max_tokens)?;
        let id = self.engine.add(&prompt_ids, sampling)?;
        if let Some(last) = self.last.replace(id) {
            self.engine.remove(last);
        }
        let mut text = String::new();
        let mut finish = None;
        while finish.is_none() {
            let known = text.len();
            for update in self.engine.step()? {
                text += update.checked_text()?;
                finish = update.finish;
            }
            if on_text(&text[known..]).is_break() {
                break;
            }
        }
        let forgotten = self.messages.drain(forgotten).len();
        self.messages.push(Message::new("assistant", &text));
        let finish = finish.unwrap_or(Finish::Cancelled);
        let reused = self.engine.reused(id);
        Ok(Reply { text, finish, prompt_ids, reused, forgotten })
    }

    /// The sampling parameters of the next turn: it has a seed of its own, and also ends at the template's end token.
    fn for_turn(&self, sampling: &Sampling) -> Sampling {
        let mut sampling = sampling.clone();
        sampling.seed = sampling.seed.wrapping_add(self.messages.len() as u64);
        sampling.end_with_turn(&self.reply_ends);
        sampling
    }

    /// Returns the prompt, and the range of old messages that it drops so that the reply has room. Messages before
    /// the first user message, such as the system prompt, always stay.
    ///
    /// Dropping a turn invalidates the cached prefix after it. So enough turns go to free a quarter of the room, and
    /// the next few can reuse the KV cache again.
    fn fit(&mut self, max_tokens: usize) -> Result<(Vec<u32>, Range<usize>)> {
        let Self { template, messages, transcript, .. } = self;
        let context = self.engine.bounds().context;
        let room = context - max_tokens.min(context / 4);
        let mut ids = transcript.prompt(template, messages)?.to_vec();
        let mut forgotten = 0..0;
        let turns = if ids.len() > room { user_turns(messages) } else { Vec::new() };
        if let [oldest, later @ .., last] = &turns[..] {
            let from = |first: usize| [&messages[..*oldest], &messages[first..]].concat();
            let is_too_long =
                |&first: &usize| template.encode(&from(first)).is_ok_and(|ids| ids.len() > room - room / 4);
            let first = *later.get(later.partition_point(is_too_long)).unwrap_or(last);
            transcript.reset();
            ids = transcript.prompt(template, &from(first))?.to_vec();
            forgotten = *oldest..first;
        }
        ensure!(
            ids.len() < context,
            "the message comes to {} tokens, which leaves no room in the context of {context}; shorten it",
            ids.len()
        );
        Ok((ids, forgotten))
    }
}

fn user_turns(messages: &[Message]) -> Vec<usize> {
    (0..messages.len()).filter(|&index| messages[index].role == "user").collect()
}
