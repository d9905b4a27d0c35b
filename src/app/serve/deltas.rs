//! The channel from the scheduler to one request's response. Its backpressure pauses a slow client's sequences.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::error::ApiError;
use super::logprobs::Scored;
use super::reply::Reply;
use crate::infer::{Finish, Token};

/// With this many deltas unread, a request's sequences pause. The step that reaches it may overshoot by one batch.
const MOST_UNREAD: usize = 256;

/// What one step added to one choice.
pub(super) struct Delta {
    pub choice: usize,
    /// Of a completion, it has only content.
    pub reply: Reply,
    /// `[prompt - 1, 1 + alternatives]`, in the first delta of a choice whose prompt is scored.
    pub prompt_scores: Vec<Token>,
    pub tokens: Vec<Scored>,
    pub finish: Option<Finish>,
}

/// `wake` is called whenever the channel stops being [full](DeltaSender::is_full).
pub(super) fn channel(wake: impl Fn() + Send + Sync + 'static) -> (DeltaSender, DeltaReceiver) {
    let (sender, receiver) = unbounded_channel();
    let unread = Arc::new(AtomicUsize::new(0));
    (DeltaSender { sender, unread: unread.clone() }, DeltaReceiver { receiver, unread, wake: Box::new(wake) })
}

/// The scheduler's end. Sending never blocks, as one thread serves every request.
#[derive(Clone)]
pub(super) struct DeltaSender {
    sender: UnboundedSender<Result<Delta, ApiError>>,
    unread: Arc<AtomicUsize>,
}

impl DeltaSender {
    pub fn send(&self, delta: Result<Delta, ApiError>) {
        self.unread.fetch_add(1, SeqCst);
        // The client may have left.
        let _ = self.sender.send(delta);
    }

    /// Whether the client is still there, and is too far behind.
    pub fn is_full(&self) -> bool {
        self.unread.load(SeqCst) >= MOST_UNREAD && !self.is_closed()
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

/// The response's end. Dropping it takes the request's sequences out of the queue and the engine.
pub(super) struct DeltaReceiver {
    receiver: UnboundedReceiver<Result<Delta, ApiError>>,
    unread: Arc<AtomicUsize>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl DeltaReceiver {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Delta, ApiError>> {
        let Some(delta) = ready!(self.receiver.poll_recv(context)) else {
            return Poll::Ready(Err(ApiError::stopping()));
        };
        if self.unread.fetch_sub(1, SeqCst) == MOST_UNREAD {
            (self.wake)();
        }
        Poll::Ready(delta)
    }
}

impl Drop for DeltaReceiver {
    fn drop(&mut self) {
        self.receiver.close();
        (self.wake)();
    }
}
