//! Text that grows, and ends before a stop string.

/// It holds back an ending that may yet become a stop string, so nothing that was shown has to be taken back.
#[derive(Default)]
pub(super) struct Text {
    all: String,
    shown: usize,
    /// What was shown at the last `mark`.
    latest: usize,
}

impl Text {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { all: String::with_capacity(bytes), ..Self::default() }
    }

    /// Adds `piece`, and says whether that completed a stop string. If so, the text now ends before it.
    pub fn push(&mut self, piece: &str, stops: &[String]) -> bool {
        self.all.push_str(piece);
        let open = &self.all[self.shown..];
        // The first to be complete wins, wherever the tokens' borders fall.
        let found = stops.iter().filter_map(|stop| open.find(stop).map(|at| (at + stop.len(), at))).min();
        let may_become_one = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&open[at..]));
        let held = || open.char_indices().map(|(at, _)| at).find(may_become_one).unwrap_or(open.len());
        self.shown += found.map_or_else(held, |(_, at)| at);
        if found.is_some() {
            self.all.truncate(self.shown);
        }
        found.is_some()
    }

    /// Releases what is held back, as no more will come.
    pub fn end(&mut self) {
        self.shown = self.all.len();
    }

    /// What has been released since `mark`.
    pub fn news(&self) -> &str {
        &self.all[self.latest..self.shown]
    }

    pub fn mark(&mut self) {
        self.latest = self.shown;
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

            let mut text = Text::default();
            let mut shown = String::new();
            let mut given = String::new();
            let stopped = pieces.iter().any(|piece| {
                text.mark();
                let stopped = text.push(piece, &stops);
                shown += text.news();
                given += piece;
                assert!(stopped || stops.iter().any(|stop| stop.starts_with(&given[shown.len()..])));
                stopped
            });
            text.mark();
            text.end();
            assert_eq!((stopped, &*(shown + text.news())), (expected.is_some(), expected.unwrap_or(&whole)));
        }
    }
}
