//! Counting right and wrong answers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::data::Origin;

/// With more different answers than this, they are not labels.
const MOST_LABELS: usize = 200;
const LONGEST_LABEL: usize = 100;
/// The different wrong answers that are counted for a label, and those that are reported.
const MOST_CONFUSIONS: usize = 256;
const SHOWN_CONFUSIONS: usize = 3;

/// How many records a model gets right.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The share of the records that it gets right. Of preference pairs, those whose chosen answer it finds likelier.
    pub accuracy: f64,
    /// The standard error of that share. Two that differ by less than about twice this may differ by chance.
    pub standard_error: f64,
    /// Of multiple choice, the share when each choice's log-probability is divided by its characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy_norm: Option<f64>,
    /// Of preference pairs against another model, the share whose chosen answer has gained more on that model than the
    /// rejected one has. DPO logs it as `rewards/accuracies`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
    /// The records that were scored.
    pub records: usize,
    /// Where the answers are a few labels, each one's figures, the commonest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<LabelAccuracy>,
}

/// How a model does on the records that have one label.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LabelAccuracy {
    /// The answer that is expected.
    pub label: String,
    /// The records that have it.
    pub records: usize,
    /// The share of them that the model gets right.
    pub accuracy: f64,
    /// The three commonest wrong answers, and how often each was given.
    pub confused_with: Vec<(String, usize)>,
}

/// A record that was answered wrongly: one line of the file of `--wrong`.
#[derive(Serialize)]
pub(crate) struct Wrong<'a> {
    #[serde(flatten)]
    pub origin: &'a Origin,
    pub expected: &'a str,
    pub answer: &'a str,
}

pub(crate) type OnWrong<'a> = &'a mut dyn FnMut(Wrong<'_>) -> anyhow::Result<()>;

#[derive(Default)]
struct Label {
    records: usize,
    right: usize,
    confusions: BTreeMap<String, usize>,
}

/// Its memory does not grow with the records.
#[derive(Default)]
pub(super) struct Tally {
    pub records: usize,
    right: usize,
    labels: BTreeMap<String, Label>,
    has_free_answers: bool,
}

impl Tally {
    pub fn add(&mut self, is_right: bool) {
        self.records += 1;
        self.right += usize::from(is_right);
    }

    /// Counts an `answer`, and says whether it is the `expected` one.
    pub fn compare(&mut self, expected: &str, answer: Option<&str>) -> bool {
        let is_right = answer == Some(expected);
        self.add(is_right);
        self.has_free_answers |= self.labels.len() > MOST_LABELS || expected.len() > LONGEST_LABEL;
        if !self.has_free_answers {
            let label = self.labels.entry(expected.into()).or_default();
            label.records += 1;
            label.right += usize::from(is_right);
            let answer = format!("{:.LONGEST_LABEL$}", answer.unwrap_or_default());
            if !is_right
                && (label.confusions.len() < MOST_CONFUSIONS || label.confusions.contains_key(&answer))
            {
                *label.confusions.entry(answer).or_default() += 1;
            }
        }
        is_right
    }

    pub fn share(&self) -> f64 {
        self.right as f64 / self.records.max(1) as f64
    }

    pub fn finish(self) -> Accuracy {
        let accuracy = self.share();
        // Labels recur. Answers that mostly do not would make a table as long as the data.
        let are_labels = !self.has_free_answers && 2 * self.labels.len() <= self.records;
        let describe = |(label, own): (String, Label)| {
            let mut confused_with = Vec::from_iter(own.confusions);
            confused_with.sort_by_key(|(_, count)| Reverse(*count));
            confused_with.truncate(SHOWN_CONFUSIONS);
            let accuracy = own.right as f64 / own.records as f64;
            LabelAccuracy { label, records: own.records, accuracy, confused_with }
        };
        let mut labels = Vec::from_iter(self.labels.into_iter().filter(|_| are_labels).map(describe));
        labels.sort_by_key(|label| Reverse(label.records));
        Accuracy {
            accuracy,
            standard_error: (accuracy * (1.0 - accuracy) / self.records.saturating_sub(1).max(1) as f64)
                .sqrt(),
            accuracy_norm: None,
            reward_accuracy: None,
            records: self.records,
            labels,
        }
    }
}
