//! An answer as server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame};

use super::answer::Answer;
use super::deltas::DeltaReceiver;

/// The body of a streamed response. It is dropped when the client leaves, which aborts the request's sequences.
pub(super) struct EventStream {
    answer: Answer,
    /// `None` once the stream has ended.
    deltas: Option<DeltaReceiver>,
    unsent: String,
}

impl EventStream {
    pub fn new(answer: Answer, deltas: DeltaReceiver) -> Self {
        Self { unsent: events(&answer.first_chunks()), answer, deltas: Some(deltas) }
    }
}

fn events(chunks: &[String]) -> String {
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        while self.unsent.is_empty() {
            let Some(deltas) = &mut self.deltas else { return Poll::Ready(None) };
            let delta = ready!(deltas.poll_next(context));
            let failed = delta.is_err();
            self.unsent = match delta {
                Ok(delta) => events(&self.answer.chunks(delta)),
                // The status has been sent, so the error is an event.
                Err(error) => events(&[error.body().to_string()]),
            };
            if failed || self.answer.is_complete() {
                self.unsent += "data: [DONE]\n\n";
                self.deltas = None;
            }
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unsent).into()))))
    }
}
