//! Stop strings in streamed text.

/// A sequence's text so far. It holds back a suffix that may yet become a stop string, so that nothing which was
/// streamed has to be taken back.
#[derive(Default)]
pub(crate) struct StreamedText {
    all: String,
    /// How many bytes of `all` have been released.
    shown: usize,
    /// The value of `shown` when the current step began.
    shown_before_step: usize,
}

impl StreamedText {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { all: String::with_capacity(bytes), ..Self::default() }
    }

    /// Adds `piece`, and says whether that completed a stop string. If so, the text now ends before it.
    pub fn push(&mut self, piece: &str, stops: &[String]) -> bool {
        self.all.push_str(piece);
        let unreleased = &self.all[self.shown..];
        // The stop string that is complete first wins, wherever the token boundaries fall.
        let found =
            stops.iter().filter_map(|stop| unreleased.find(stop).map(|at| (at + stop.len(), at))).min();
        if let Some((_, start)) = found {
            self.shown += start;
            self.all.truncate(self.shown);
            return true;
        }
        let may_start_a_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&unreleased[at..]));
        self.shown +=
            unreleased.char_indices().map(|(at, _)| at).find(may_start_a_stop).unwrap_or(unreleased.len());
        false
    }

    /// Releases what is held back, as no more will come.
    pub fn end(&mut self) {
        self.shown = self.all.len();
    }

    /// The text that has been released since `begin_step`.
    pub fn delta(&self) -> &str {
        &self.all[self.shown_before_step..self.shown]
    }

    pub fn begin_step(&mut self) {
        self.shown_before_step = self.shown;
    }

    pub fn into_string(self) -> String {
        self.all
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn however_it_is_cut_the_text_ends_before_the_first_stop_and_is_shown_as_soon_as_it_is_safe() {
        for case in 0..2000 {
            let random = Random::new(case);
            let word = |label: u64, most: u64| -> String {
                let random = random.fork(label);
                (0..=random.below(99, most)).map(|i| ['a', 'b', 'é'][random.below(i, 3) as usize]).collect()
            };
            let pieces = Vec::from_iter((0..6).map(|i| word(i, 3)));
            let stops = [word(10, 6), word(11, 5)];
            let whole = pieces.concat();
            let before_stop =
                |end| stops.iter().filter_map(|stop| whole.get(..end)?.strip_suffix(stop)).min();
            let expected = (0..=whole.len()).find_map(before_stop);

            let mut text = StreamedText::default();
            let mut shown = String::new();
            let mut given = String::new();
            let stopped = pieces.iter().any(|piece| {
                text.begin_step();
                let stopped = text.push(piece, &stops);
                shown += text.delta();
                given += piece;
                assert!(stopped || stops.iter().any(|stop| stop.starts_with(&given[shown.len()..])));
                stopped
            });
            text.begin_step();
            text.end();
            assert_eq!((stopped, &*(shown + text.delta())), (expected.is_some(), expected.unwrap_or(&whole)));
        }
    }
}
