//! The parts that a column can play. Each is also the name of the column that plays it by default.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

/// What is learnt, in the layouts that need no second key to be told apart.
pub(super) const USUAL: [&str; 3] = ["text", "completion", "messages"];
/// Other names for `messages`.
pub(super) const CONVERSATIONS: [&str; 2] = ["conversations", "conversation"];
/// The user's turn and the assistant's. Of several, the first counts.
pub(super) const QUESTIONS: [&str; 7] =
    ["instruction", "question", "prompt", "query", "problem", "input", "user"];
pub(super) const ANSWERS: [&str; 5] = ["output", "response", "solution", "answer", "assistant"];
/// The parts that are appended to the question, each after a blank line.
pub(super) const ADDITIONS: [&str; 2] = ["input", "context"];
pub(super) const SYSTEM: [&str; 2] = ["system", "system_prompt"];
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
pub(super) const TOOLS: [&str; 2] = ["tools", "functions"];
pub(super) const HISTORY: &str = "history";
pub(super) const TEMPLATE_VARIABLES: &str = "chat_template_kwargs";
/// The parts in which false or 0 excludes an answer from the loss.
pub(super) const WANTED: [&str; 6] = ["label", "weight", "loss", "loss_weight", "train", "training"];
/// Beside `text`, these make a labelled table.
pub(super) const LABELS: [&str; 3] = ["label_text", "label", "labels"];
pub(super) const CLASSES: [&str; 6] = ["category", "class", "intent", "sentiment", "target", "topic"];
pub(super) const PREFERENCES: [&str; 2] = ["chosen", "rejected"];
pub(super) const CHOICES: [&str; 3] = ["choices", "options", "endings"];
/// What says which of the choices is right.
pub(super) const RIGHT_CHOICE: [&str; 4] = ["answer", "gold", "answerKey", "label"];
/// The parts that raw text has no place for.
pub(super) const OF_CHATS: [&str; 10] = [
    "system",
    "system_prompt",
    "input",
    "context",
    "reasoning_content",
    "reasoning",
    "thinking",
    "tools",
    "functions",
    HISTORY,
];
/// The parts that an answer depends on, but that mila can't show to a model.
pub(super) const UNREADABLE: [&str; 10] = [
    "image",
    "images",
    "audio",
    "audios",
    "video",
    "videos",
    "documents",
    "choices",
    "options",
    "tool_calls",
];

fn all() -> impl Iterator<Item = &'static str> {
    let lists: [&[&str]; 14] = [
        &USUAL,
        &CONVERSATIONS,
        &QUESTIONS,
        &ANSWERS,
        &ADDITIONS,
        &SYSTEM,
        &REASONING,
        &TOOLS,
        &[HISTORY, TEMPLATE_VARIABLES],
        &WANTED,
        &LABELS,
        &CLASSES,
        &PREFERENCES,
        &UNREADABLE,
    ];
    lists.into_iter().flatten().copied()
}

pub(super) fn is_part(name: &str) -> bool {
    all().any(|part| part.eq_ignore_ascii_case(name))
}

/// Refuses a `data.columns` that names no part, or that is ambiguous.
pub(super) fn check_columns(columns: &BTreeMap<String, Option<String>>) -> Result<()> {
    for (part, column) in columns {
        match column {
            _ if all().any(|known| known == part) => {}
            Some(column) if is_part(column) => {
                bail!(
                    "`data.columns`: the part comes first, and then its column, as in {{\"{column}\": \"{part}\"}}"
                )
            }
            _ => bail!(
                "`data.columns`: unknown part `{part}`; use `text`, `prompt` and `completion`, `user` and `assistant`, \
                 `messages`, `chosen` and `rejected`, or `choices` and `answer`, and beside those `system`, `context`, `reasoning`, `tools` or `weight`"
            ),
        }
    }
    let mut given = Vec::from_iter(columns.values().flatten());
    given.sort();
    if let Some(pair) = given.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!("`data.columns` gives the column `{}` two parts; keep one", pair[0]);
    }
    let learnt = USUAL.iter().chain(&CONVERSATIONS).chain(&ANSWERS);
    let learnt = Vec::from_iter(learnt.filter(|&&part| columns.get(part).is_some_and(Option::is_some)));
    ensure!(
        learnt.len() < 2,
        "`data.columns` gives both `{}` and `{}` as what is learnt; keep one, and give what is asked as `prompt` or `user`",
        learnt[0],
        learnt[1]
    );
    Ok(())
}
