//! A conversation, whose cache is kept from turn to turn.

use std::borrow::BorrowMut;
use std::fmt;
use std::ops::ControlFlow;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::{Engine, Finish, Sampling, SequenceId};
use crate::text::ChatTemplate;
use crate::{EngineOptions, LanguageModel, Message};

/// A conversation in the model's own chat template. Only what is new in a turn is computed.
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
    /// The last turn, which stays in the engine so that the next can share its cache.
    last: Option<SequenceId>,
}

impl<M> fmt::Debug for Chat<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("messages", &self.messages).finish_non_exhaustive()
    }
}

/// What one turn came to.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// What the model said.
    pub text: String,
    /// Why it ended.
    pub finish: Finish,
    /// The ids of the conversation up to it.
    pub prompt_ids: Vec<u32>,
    /// How many of those were in the cache already.
    pub reused: usize,
    /// The oldest messages that were dropped to make room in the context.
    pub forgotten: usize,
}

impl LanguageModel {
    /// The ids of `messages` in the model's chat template, up to where its reply begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_in(&ChatTemplate::of(&self.text)?, messages)
    }

    fn encode_chat_in(&self, template: &ChatTemplate, messages: &[Message]) -> Result<Vec<u32>> {
        let tokenizer =
            self.tokenizer().context("the model has no tokenizer; put a tokenizer.json in its folder")?;
        tokenizer.encode(&template.render(messages, true)?)
    }
}

impl<M: BorrowMut<LanguageModel>> Chat<M> {
    /// An empty conversation. A model without a chat template is refused.
    pub fn new(model: M, options: &EngineOptions) -> Result<Self> {
        let template = ChatTemplate::of(&model.borrow().text)?;
        let reply_ends = model.borrow().reply_ends(&template);
        let engine = Engine::new(model, &EngineOptions { batch: 1, ..*options })?;
        Ok(Self { engine, template, reply_ends, messages: Vec::new(), last: None })
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The conversation, to add a system message, take back a turn or clear it.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        &mut self.messages
    }

    /// Adds the user's `text` and the model's reply. After each step, `on_text` gets what has become certain, which
    /// may be nothing, and can cut the reply short. After an error the conversation is as it was.
    pub fn say(
        &mut self,
        text: &str,
        sampling: &Sampling,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let mut messages = [&self.messages[..], &[Message::new("user", text)]].concat();
        let prompt_ids = self.fit(&mut messages, sampling.max_tokens)?;
        let forgotten = self.messages.len() + 1 - messages.len();
        let id = self.engine.add(&prompt_ids, &self.for_turn(sampling))?;
        if let Some(last) = self.last.replace(id) {
            self.engine.remove(last);
        }
        let (mut text, mut finish) = (String::new(), None);
        while finish.is_none() {
            let known = text.len();
            for update in self.engine.step()? {
                text += update.text;
                finish = update.finish;
            }
            finish = finish.or(on_text(&text[known..]).break_value().map(|()| Finish::Cancelled));
        }
        messages.push(Message::new("assistant", &text));
        self.messages = messages;
        let (finish, reused) = (finish.unwrap_or(Finish::Cancelled), self.engine.reused(id));
        Ok(Reply { text, finish, prompt_ids, reused, forgotten })
    }

    /// Each turn draws other random numbers, and ends at the template's end token too.
    fn for_turn(&self, sampling: &Sampling) -> Sampling {
        let mut sampling = sampling.clone();
        sampling.seed = sampling.seed.wrapping_add(self.messages.len() as u64);
        sampling.end_with_turn(&self.reply_ends);
        sampling
    }

    /// Drops the oldest turns, but no system message, until the reply has room. It gives the prompt.
    fn fit(&self, messages: &mut Vec<Message>, max_tokens: usize) -> Result<Vec<u32>> {
        let context = self.engine.bounds().context;
        loop {
            let ids = self.engine.model().encode_chat_in(&self.template, messages)?;
            let mut turns = (0..messages.len()).filter(|&index| messages[index].role == "user");
            let is_roomy = ids.len() + max_tokens.min(context / 4) <= context;
            match (turns.next(), turns.next()) {
                (Some(oldest), Some(next)) if !is_roomy => drop(messages.drain(oldest..next)),
                _ if ids.len() < context => return Ok(ids),
                _ => bail!(
                    "the message comes to {} tokens, which leaves no room in the context of {context}; shorten it",
                    ids.len()
                ),
            }
        }
    }
}
