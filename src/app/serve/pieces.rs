//! The way from the batch to one request's reader. It tells the batch when to wait for that reader.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::fault::Fault;
use super::logprobs::Scored;
use crate::infer::Finish;

/// With this many pieces unread, a request's sequences pause. The step that gets there may add a batch more.
const MOST_UNREAD: usize = 256;

/// What one step added to one choice.
#[derive(Clone, Default)]
pub(super) struct Piece {
    pub choice: usize,
    pub text: String,
    pub tokens: Vec<Scored>,
    pub finish: Option<Finish>,
}

/// `wake` is called whenever the channel stops being [full](PieceSender::is_full).
pub(super) fn channel(wake: impl Fn() + Send + Sync + 'static) -> (PieceSender, Pieces) {
    let (sender, receiver) = unbounded_channel();
    let unread = Arc::new(AtomicUsize::new(0));
    (PieceSender { sender, unread: unread.clone() }, Pieces { receiver, unread, wake: Box::new(wake) })
}

/// Sending never waits, as the batch's thread serves every request.
#[derive(Clone)]
pub(super) struct PieceSender {
    sender: UnboundedSender<Result<Piece, Fault>>,
    unread: Arc<AtomicUsize>,
}

impl PieceSender {
    pub fn send(&self, piece: Result<Piece, Fault>) {
        self.unread.fetch_add(1, SeqCst);
        // The reader may have left.
        let _ = self.sender.send(piece);
    }

    /// Whether there is a reader, and it is too far behind.
    pub fn is_full(&self) -> bool {
        self.unread.load(SeqCst) >= MOST_UNREAD && !self.is_closed()
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

/// What a request gets back. Dropping it takes the request's sequences out of the queue and the engine.
pub(super) struct Pieces {
    receiver: UnboundedReceiver<Result<Piece, Fault>>,
    unread: Arc<AtomicUsize>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Pieces {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Piece, Fault>> {
        let Some(piece) = ready!(self.receiver.poll_recv(context)) else {
            return Poll::Ready(Err(Fault::stopping()));
        };
        if self.unread.fetch_sub(1, SeqCst) == MOST_UNREAD {
            (self.wake)();
        }
        Poll::Ready(piece)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        self.receiver.close();
        (self.wake)();
    }
}
