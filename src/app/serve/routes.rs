//! From a request to its response: access checks, routing, and the limits on the body.

use std::sync::Arc;

use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::answer::Answer;
use super::budget::{Budget, Held};
use super::error::ApiError;
use super::metrics::Metrics;
use super::request::{Api, RequestParser};
use super::scheduler::Queue;
use super::sse::EventStream;
use super::{ServeOptions, access, tokenize};

/// The threads that tokenize prompts, compile grammars and write long answers.
pub(super) const WORKERS: usize = 2;

type Response = hyper::Response<Either<Full<Bytes>, EventStream>>;

enum Route<'a> {
    Health,
    Models,
    Model(&'a str),
    Generate(Api),
    Tokenize,
    Detokenize,
    TokenizerInfo,
    Metrics,
}

impl<'a> Route<'a> {
    fn of(path: &'a str) -> Option<Self> {
        match path {
            "/health" => Some(Self::Health),
            "/v1/models" => Some(Self::Models),
            "/v1/completions" => Some(Self::Generate(Api::Completions)),
            "/v1/chat/completions" => Some(Self::Generate(Api::Chat)),
            "/tokenize" => Some(Self::Tokenize),
            "/detokenize" => Some(Self::Detokenize),
            "/tokenizer_info" => Some(Self::TokenizerInfo),
            "/metrics" => Some(Self::Metrics),
            _ => path.strip_prefix("/v1/models/").map(Self::Model),
        }
    }

    fn methods(&self) -> &'static str {
        if matches!(self, Self::Generate(_) | Self::Tokenize | Self::Detokenize) {
            "POST"
        } else {
            "GET, HEAD"
        }
    }
}

pub(super) struct Routes {
    pub queue: Queue,
    parser: RequestParser,
    pub options: ServeOptions,
    /// One permit for each worker. A request that is waiting for one is dropped if its client leaves.
    tokenizing: Arc<Semaphore>,
    logprobs: Budget,
    metrics: Arc<Metrics>,
    started: i64,
}

impl Routes {
    pub fn new(parser: RequestParser, queue: Queue, metrics: Arc<Metrics>, options: &ServeOptions) -> Self {
        let tokenizing = Arc::new(Semaphore::new(WORKERS));
        let started = chrono::Utc::now().timestamp();
        Self {
            queue,
            parser,
            options: options.clone(),
            tokenizing,
            logprobs: Budget::new(options.max_logprobs),
            metrics,
            started,
        }
    }

    pub async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let method = request.method().clone();
        let path = request.uri().path().to_owned();
        let route = Route::of(&path);
        let error = match self.try_respond(route.as_ref(), request).await {
            Ok(response) => return response,
            Err(error) => error,
        };
        self.options.log(format_args!("{method} {path}: {}: {}", error.status, error.message));
        let mut response = json_response(error.body().to_string());
        *response.status_mut() = error.status;
        let advice = match error.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => route.map(|route| (header::ALLOW, route.methods())),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        // Other errors may leave the body unread, and the rest of it would be taken for the next request.
        if method != Method::GET && !matches!(error.status.as_u16(), 400 | 429) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn try_respond(
        self: &Arc<Self>,
        route: Option<&Route<'_>>,
        request: Request<Incoming>,
    ) -> Result<Response, ApiError> {
        let method = request.method();
        let path = request.uri().path();
        self.check_access(&request, matches!(route, Some(Route::Health)))?;
        let route = route.ok_or_else(|| {
            let routes = "/v1/chat/completions, /v1/completions, /v1/models, /tokenize, /detokenize, /tokenizer_info, /metrics and /health";
            ApiError::new(
                StatusCode::NOT_FOUND,
                "unknown_url",
                format!("{path} does not exist; there are {routes}"),
            )
        })?;
        if !route.methods().split(", ").any(|allowed| method == allowed) {
            let message = format!("{path} takes {}, not {method}", route.methods());
            return Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message));
        }
        let model = json!({"id": self.parser.model_id, "object": "model", "created": self.started, "owned_by": "mila"});
        let body = match *route {
            Route::Health => json!({"status": "ok", "sequences": self.queue.sequences()}),
            Route::Models => json!({"object": "list", "data": [model]}),
            Route::Model(id) => {
                self.parser.check_model(&percent_decode_str(id).decode_utf8_lossy())?;
                model
            }
            Route::Generate(api) => return self.generate(api, request.into_body()).await,
            Route::Tokenize => return self.convert(request.into_body(), tokenize::tokenize).await,
            Route::Detokenize => return self.convert(request.into_body(), tokenize::detokenize).await,
            Route::TokenizerInfo => self.parser.tokenizer_info.clone(),
            Route::Metrics => {
                let text = self.metrics.text(self.queue.sequences()).map_err(ApiError::internal)?;
                return Ok(typed(
                    Either::Left(Full::new(text.into())),
                    "text/plain; version=0.0.4; charset=utf-8",
                ));
            }
        };
        Ok(json_response(body.to_string()))
    }

    fn check_access(&self, request: &Request<Incoming>, is_health: bool) -> Result<(), ApiError> {
        match &self.options.api_key {
            Some(_) if is_health => Ok(()),
            Some(key) => access::check_key(request, key),
            None => {
                access::check_host(request, &self.options)?;
                access::check_origin(request, &self.options)
            }
        }
    }

    /// Runs `work` on a worker, once one is free.
    async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let routes = self.clone();
        let turn = self.tokenizing.clone().acquire_owned().await;
        let work = move || {
            let _turn = turn;
            work(&routes)
        };
        spawn_blocking(work).await.map_err(ApiError::internal)?
    }

    /// Answers a request that needs only the tokenizer.
    async fn convert(
        self: &Arc<Self>,
        body: Incoming,
        convert: fn(&RequestParser, &[u8]) -> Result<Value, ApiError>,
    ) -> Result<Response, ApiError> {
        let body = self.read_body(body).await?;
        self.on_worker(move |routes| Ok(convert(&routes.parser, &body)?.to_string())).await.map(json_response)
    }

    async fn generate(self: &Arc<Self>, api: Api, body: Incoming) -> Result<Response, ApiError> {
        let body = self.read_body(body).await?;
        // Room in the queue is taken first, so that a full server spends nothing on tokenizing.
        let permit = self.queue.take_permits(1)?;
        let submit = move |routes: &Self| {
            let request = routes.parser.parse(api, &body, routes.queue.capacity)?;
            if !request.stream {
                routes.logprobs.check(routes.parser.certain_logprobs(&request))?;
            }
            let deltas = routes.queue.submit(&request, permit)?;
            Ok((request.stream, Answer::new(request, &routes.parser), deltas))
        };
        let (stream, mut answer, deltas) = self.on_worker(submit).await?;
        if !stream {
            let (choices, share) = answer.gather(deltas, &self.logprobs).await?;
            // With log-probabilities the JSON can be megabytes. Rendering it on this thread would hold up every stream.
            let render = move || Bytes::from_owner(Held { json: answer.whole(&choices), _share: share });
            return spawn_blocking(render).await.map(json_response).map_err(ApiError::internal);
        }
        let mut response =
            typed(Either::Right(EventStream::new(answer, deltas)), "text/event-stream; charset=utf-8");
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        Ok(response)
    }

    async fn read_body(&self, body: Incoming) -> Result<Bytes, ApiError> {
        let most = self.options.max_body;
        let too_large = || {
            let message =
                format!("the body is over the limit of {most} bytes; send less, or raise `--max-body`");
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        // A declared length is refused without waiting for its bytes.
        if body.size_hint().lower() > most as u64 {
            return Err(too_large());
        }
        match tokio::time::timeout(self.options.timeout, Limited::new(body, most).collect()).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
            Ok(Err(error)) => {
                Err(ApiError::bad_request("invalid_body", format!("the body is broken: {error}")))
            }
            Err(_) => {
                let message = format!("the body did not arrive within {:?}", self.options.timeout);
                Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message))
            }
        }
    }
}

fn json_response(body: impl Into<Bytes>) -> Response {
    typed(Either::Left(Full::new(body.into())), "application/json")
}

fn typed(body: Either<Full<Bytes>, EventStream>, content_type: &'static str) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
