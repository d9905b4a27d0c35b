//! Patterns over dotted names.

/// The name of `member` within the module at `path`, which is empty for the root.
pub(crate) fn dotted(path: &str, member: &str) -> String {
    if path.is_empty() { member.into() } else { format!("{path}.{member}") }
}

/// Whether `name` matches `pattern`, in which `*` stands for any run of characters, dots included.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|name| name.strip_suffix(tail));
    let skip_past = |text: &'_ str, part: &str| text.find(part).map(|at| at + part.len());
    between.is_some_and(|text| {
        middle.split('*').try_fold(0, |at, part| Some(at + skip_past(&text[at..], part)?)).is_some()
    })
}

/// Whether `pattern` matches `name`, or a module that it is within.
pub(crate) fn covers(pattern: &str, name: &str) -> bool {
    matches(pattern, name) || name.match_indices('.').any(|(end, _)| matches(pattern, &name[..end]))
}

/// Whether `pattern` matches `name`, or its last few parts.
pub(crate) fn matches_suffix(pattern: &str, name: &str) -> bool {
    matches(pattern, name) || name.match_indices('.').any(|(dot, _)| matches(pattern, &name[dot + 1..]))
}

/// `; did you mean ..?` with the nearest of `names`, or nothing if there are none.
pub(crate) fn suggestion<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    // A name that holds the whole of what was typed, or the reverse, is nearer than its spelling says.
    let wanted = &wanted.to_lowercase();
    let likeness = |name: &str| {
        let name = &name.to_lowercase();
        let holds = name.len().min(wanted.len()) > 2 && (name.contains(wanted) || wanted.contains(name));
        strsim::normalized_damerau_levenshtein(wanted, name) + if holds { 0.3 } else { 0.0 }
    };
    let nearest = names.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest.map_or(String::new(), |name| format!("; did you mean `{name}`?"))
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    fn by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => (0..=name.len()).any(|skip| by_definition(rest, &name[skip..])),
            Some((first, rest)) => name.first() == Some(first) && by_definition(rest, &name[1..]),
        }
    }

    #[test]
    fn patterns_match_as_defined() {
        let word = |random: Random, letters: &[u8]| -> String {
            (0..random.below(99, 7))
                .map(|i| letters[random.below(i, letters.len() as u64) as usize] as char)
                .collect()
        };
        for case in 0..20_000 {
            let pattern = word(Random::new(case), b"ab.**");
            let name = word(Random::new(case).fork(1), b"ab.");
            assert_eq!(
                matches(&pattern, &name),
                by_definition(pattern.as_bytes(), name.as_bytes()),
                "{pattern} {name}"
            );
        }
    }
}
