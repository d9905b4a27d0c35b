//! From a request to its response: the key, the route and the body's bounds.

use std::sync::Arc;

use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::answer::Answer;
use super::batch::Queue;
use super::budget::{Budget, Held};
use super::events::Events;
use super::fault::Fault;
use super::request::{Api, Reader};
use super::{ServeOptions, access};

/// The threads that tokenize prompts and write long answers.
pub(super) const WORKERS: usize = 2;

type Response = hyper::Response<Either<Full<Bytes>, Events>>;

enum Route<'a> {
    Health,
    Models,
    Model(&'a str),
    Generate(Api),
}

impl<'a> Route<'a> {
    fn of(path: &'a str) -> Option<Self> {
        match path {
            "/health" => Some(Self::Health),
            "/v1/models" => Some(Self::Models),
            "/v1/completions" => Some(Self::Generate(Api::Completions)),
            "/v1/chat/completions" => Some(Self::Generate(Api::Chat)),
            _ => path.strip_prefix("/v1/models/").map(Self::Model),
        }
    }

    fn methods(&self) -> &'static str {
        if matches!(self, Self::Generate(_)) { "POST" } else { "GET, HEAD" }
    }
}

pub(super) struct Routes {
    pub queue: Queue,
    reader: Reader,
    pub options: ServeOptions,
    /// A request waits here for a worker, where it is dropped if its client leaves.
    tokenizing: Arc<Semaphore>,
    logprobs: Budget,
    started: i64,
}

impl Routes {
    pub fn new(reader: Reader, queue: Queue, options: &ServeOptions) -> Self {
        let tokenizing = Arc::new(Semaphore::new(WORKERS));
        let started = chrono::Utc::now().timestamp();
        Self {
            queue,
            reader,
            options: options.clone(),
            tokenizing,
            logprobs: Budget::new(options.max_logprobs),
            started,
        }
    }

    pub async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let method = request.method().clone();
        let path = request.uri().path().to_owned();
        let route = Route::of(&path);
        let fault = match self.try_respond(route.as_ref(), request).await {
            Ok(response) => return response,
            Err(fault) => fault,
        };
        self.options.log(format_args!("{method} {path}: {}: {}", fault.status, fault.message));
        let mut response = json_response(fault.body().to_string());
        *response.status_mut() = fault.status;
        let advice = match fault.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => route.map(|route| (header::ALLOW, route.methods())),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        // These come before the body is read, and what is left of it would be taken for the next request.
        if method != Method::GET && !matches!(fault.status.as_u16(), 400 | 429) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn try_respond(
        self: &Arc<Self>,
        route: Option<&Route<'_>>,
        request: Request<Incoming>,
    ) -> Result<Response, Fault> {
        let method = request.method();
        let path = request.uri().path();
        self.check_access(&request, matches!(route, Some(Route::Health)))?;
        let route = route.ok_or_else(|| {
            let routes = "/v1/chat/completions, /v1/completions, /v1/models and /health";
            Fault::new(
                StatusCode::NOT_FOUND,
                "unknown_url",
                format!("{path} does not exist; there are {routes}"),
            )
        })?;
        if !route.methods().split(", ").any(|allowed| method == allowed) {
            let message = format!("{path} takes {}, not {method}", route.methods());
            return Err(Fault::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message));
        }
        let model = json!({"id": self.reader.model_id, "object": "model", "created": self.started, "owned_by": "mila"});
        let body = match *route {
            Route::Health => json!({"status": "ok", "sequences": self.queue.sequences()}),
            Route::Models => json!({"object": "list", "data": [model]}),
            Route::Model(id) => {
                self.reader.check_model(&percent_decode_str(id).decode_utf8_lossy()).map(|()| model)?
            }
            Route::Generate(api) => return self.generate(api, request.into_body()).await,
        };
        Ok(json_response(body.to_string()))
    }

    fn check_access(&self, request: &Request<Incoming>, is_health: bool) -> Result<(), Fault> {
        match &self.options.api_key {
            Some(_) if is_health => Ok(()),
            Some(key) => access::check_key(request, key),
            None => {
                access::check_host(request, &self.options)?;
                access::check_origin(request, &self.options)
            }
        }
    }

    async fn generate(self: &Arc<Self>, api: Api, body: Incoming) -> Result<Response, Fault> {
        let body = self.read_body(body).await?;
        // The place comes first, so that a full server spends nothing on tokenizing.
        let place = self.queue.take_places(1)?;
        let routes = self.clone();
        let turn = self.tokenizing.clone().acquire_owned().await;
        let submit = move || {
            let _turn = turn;
            let order = routes.reader.read(api, &body, routes.queue.capacity)?;
            if !order.stream {
                routes.logprobs.check(routes.reader.certain_logprobs(&order))?;
            }
            let pieces = routes.queue.submit(&order, place)?;
            Ok((order.stream, Answer::new(order, &routes.reader), pieces))
        };
        let (stream, mut answer, pieces) = spawn_blocking(submit).await.map_err(Fault::internal)??;
        if !stream {
            let (choices, share) = answer.gather(pieces, &self.logprobs).await?;
            // With log-probabilities it can be megabytes, which would hold up every stream.
            let render = move || Bytes::from_owner(Held { json: answer.whole(&choices), _share: share });
            return spawn_blocking(render).await.map(json_response).map_err(Fault::internal);
        }
        let mut response =
            typed(Either::Right(Events::new(answer, pieces)), "text/event-stream; charset=utf-8");
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        Ok(response)
    }

    async fn read_body(&self, body: Incoming) -> Result<Bytes, Fault> {
        let most = self.options.max_body;
        let too_large = || {
            let message =
                format!("the body is over the limit of {most} bytes; send less, or raise `--max-body`");
            Fault::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        // A declared length is refused without waiting for its bytes.
        if body.size_hint().lower() > most as u64 {
            return Err(too_large());
        }
        match tokio::time::timeout(self.options.timeout, Limited::new(body, most).collect()).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
            Ok(Err(error)) => Err(Fault::bad_request("invalid_body", format!("the body is broken: {error}"))),
            Err(_) => {
                let message = format!("the body did not arrive within {:?}", self.options.timeout);
                Err(Fault::new(StatusCode::REQUEST_TIMEOUT, "timeout", message))
            }
        }
    }
}

fn json_response(body: impl Into<Bytes>) -> Response {
    typed(Either::Left(Full::new(body.into())), "application/json")
}

fn typed(body: Either<Full<Bytes>, Events>, content_type: &'static str) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
