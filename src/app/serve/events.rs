//! An answer as server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame};

use super::answer::Answer;
use super::pieces::Pieces;

/// A response's body. It is dropped when the client leaves, and with it the request's sequences.
pub(super) struct Events {
    answer: Answer,
    /// Gone once the stream has ended.
    pieces: Option<Pieces>,
    unsent: String,
}

impl Events {
    pub fn new(answer: Answer, pieces: Pieces) -> Self {
        Self { unsent: events(&answer.opening()), answer, pieces: Some(pieces) }
    }
}

fn events(chunks: &[String]) -> String {
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        while self.unsent.is_empty() {
            let Some(pieces) = &mut self.pieces else { return Poll::Ready(None) };
            let piece = ready!(pieces.poll_next(context));
            let failed = piece.is_err();
            self.unsent = match piece {
                Ok(piece) => events(&self.answer.chunks(piece)),
                // The status has been sent, so the error is an event.
                Err(fault) => events(&[fault.body().to_string()]),
            };
            if failed || self.answer.is_complete() {
                self.unsent += "data: [DONE]\n\n";
                self.pieces = None;
            }
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unsent).into()))))
    }
}
