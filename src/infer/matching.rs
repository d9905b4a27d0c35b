//! When a model's answer counts as the record's.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::{Regex, RegexBuilder};

/// A number as people write it. A minus after a digit or a letter is a dash or a subtraction, and no sign.
static NUMBER: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(\B[-−])?[$€£]?([0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+|\B)(\.[0-9]+)?").ok());

#[derive(Clone, Debug)]
pub(crate) enum Matching {
    /// The whole texts are equal, but for the whitespace around them.
    Whole,
    /// Their last numbers have the same value.
    Number,
    /// The last matches of a pattern are equal, or those of its first group if it has one.
    Pattern(Regex),
}

/// The last number in `text`, in one spelling for each value.
fn last_number(text: &str) -> Option<String> {
    let has_digits = |found: &regex::Captures<'_>| !found[2].is_empty() || found.get(3).is_some();
    let found = NUMBER.as_ref()?.captures_iter(text).filter(has_digits).last()?;
    let whole = found[2].replace(',', "");
    let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
    let fraction = found.get(3).map_or("", |own| own.as_str()).trim_end_matches('0').trim_end_matches('.');
    let is_negative = found.get(1).is_some() && (whole, fraction) != ("0", "");
    Some(format!("{}{whole}{fraction}", if is_negative { "-" } else { "" }))
}

impl Matching {
    /// `whole`, `number`, or else a regular expression.
    pub fn parse(text: &str) -> Result<Self> {
        const MOST_BYTES: usize = 1 << 22;
        Ok(match text {
            "whole" => Self::Whole,
            "number" => Self::Number,
            pattern => Self::Pattern(
                RegexBuilder::new(pattern)
                    .size_limit(MOST_BYTES)
                    .build()
                    .context("answers match as `whole`, as `number`, or by a regular expression")?,
            ),
        })
    }

    /// Whether `answer` ends as those of GSM8K do, with `#### 18`.
    pub fn is_worked_sum(answer: &str) -> bool {
        let result = answer.trim_end().rsplit_once("####").map(|(_, result)| result.trim());
        result.is_some_and(|result| !result.contains(char::is_alphabetic) && last_number(result).is_some())
    }

    /// What is compared of `text`, if it has that. Reasoning in `<think>` tags is no part of an answer.
    pub fn extract(&self, text: &str) -> Option<String> {
        let text = text.rsplit("</think>").next().unwrap_or(text).trim();
        match self {
            Self::Whole => Some(text.into()),
            Self::Number => last_number(text),
            Self::Pattern(pattern) => {
                let found = pattern.captures_iter(text).filter(|found| !found[0].is_empty()).last()?;
                let group = found.iter().skip(1).flatten().next();
                Some(group.map_or(&found[0], |group| group.as_str()).trim().into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn each_way_extracts_what_a_reader_would() {
        let cases = [
            ("whole", " billing\n", Some("billing")),
            ("whole", "<think>maybe sales</think>\n\nbilling", Some("billing")),
            ("number", "16 - 3 - 4 = <<16-3-4=9>>9 eggs\n#### 18", Some("18")),
            ("number", "It costs $1,234.50.", Some("1234.5")),
            ("number", "The answer is 18.00", Some("18")),
            ("number", "She has -$5 left", Some("-5")),
            ("number", "pages 10-12", Some("12")),
            ("number", "COVID-19", Some("19")),
            ("number", "about .50 of it", Some("0.5")),
            ("number", "1,2,3", Some("3")),
            ("number", "12,3456", Some("3456")),
            ("number", "-0.0", Some("0")),
            ("number", "100", Some("100")),
            ("number", "no idea - sorry, $", None),
            (r"\b[A-D]\b", "Not A, but C.", Some("C")),
            (r"answer is (\w+)|it's (\w+)", "The answer is no. Well, it's yes", Some("yes")),
            (r"\d*", "none", None),
        ];
        for (way, text, expected) in cases {
            assert_eq!(Matching::parse(way).unwrap().extract(text).as_deref(), expected, "{way}: {text}");
        }
        assert!(Matching::parse("(").is_err() && Matching::parse(r"(\w{999}){999}").is_err());
    }

    #[test]
    fn a_number_has_its_value_however_it_is_written() {
        for random in (0..500).map(Random::new) {
            let cents = random.below(0, 10u64.pow(1 + random.below(1, 10) as u32));
            let digits = (cents / 100).to_string();
            let groups = Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy));
            let whole = groups.join(["", ","][random.below(2, 2) as usize]);
            let sign = ["", "-"][random.below(3, 2) as usize];
            let found =
                last_number(&format!("After 3 days, it is {sign}{whole}.{:02}.", cents % 100)).unwrap();
            let value = cents as f64 / if sign.is_empty() { 100.0 } else { -100.0 };
            assert_eq!(found, (value + 0.0).to_string());
        }
    }
}
