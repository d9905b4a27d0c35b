//! The limit on the log-probabilities in answers that are not streamed, which are held whole until they are read.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;

/// All answers together may hold as much as this many of the largest.
const LARGEST_ANSWERS: usize = 4;

#[derive(Clone)]
pub(super) struct Budget {
    /// The most log-probabilities in one answer.
    most: usize,
    /// One permit for each log-probability that all answers together may still hold.
    free: Arc<Semaphore>,
}

impl Budget {
    pub fn new(most: usize) -> Self {
        Self { most, free: Arc::new(Semaphore::new(most * LARGEST_ANSWERS)) }
    }

    /// Refuses one answer of `count` log-probabilities, if that is too many.
    pub fn check(&self, count: usize) -> Result<(), ApiError> {
        if count <= self.most {
            return Ok(());
        }
        let message = format!(
            "an answer that is not streamed has at most {} log-probabilities; set `stream`, ask for fewer, or \
             raise `--max-logprobs`",
            self.most
        );
        Err(ApiError::bad_request("answer_too_large", message).at("logprobs"))
    }

    /// Adds `count` to an answer's share.
    pub fn take(&self, count: usize, share: &mut Share) -> Result<(), ApiError> {
        self.check(share.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits) + count)?;
        let more = self.free.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message =
                "the server holds too many answers with log-probabilities; set `stream`, or try again soon";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        match &mut share.0 {
            Some(held) => held.merge(more),
            None => share.0 = Some(more),
        }
        Ok(())
    }
}

/// What one answer holds of the budget, until this is dropped.
#[derive(Default)]
pub(super) struct Share(Option<OwnedSemaphorePermit>);

/// An answer's JSON, which keeps its share until the connection has sent it.
pub(super) struct Held {
    pub json: String,
    pub _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use hyper::body::Bytes;

    use super::*;

    #[test]
    fn answers_hold_their_share_until_their_last_byte_is_gone() {
        let budget = Budget::new(10);
        let answer = || {
            let mut share = Share::default();
            budget.take(10, &mut share).map_err(|error| error.status.as_u16())?;
            Ok(Bytes::from_owner(Held { json: "{}".into(), _share: share }).slice(1..))
        };
        let mut unread = Vec::from_iter((0..4).map(|_| answer().unwrap()));
        assert_eq!(answer(), Err(429));
        unread.pop();
        assert_eq!(answer(), Ok(Bytes::from("}")));
    }
}
