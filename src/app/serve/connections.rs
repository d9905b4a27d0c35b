//! Accepting connections, and ending them.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::routes::{Routes, WORKERS};

/// Connections beyond one for each sequence. Further ones wait to be accepted.
const SPARE_CONNECTIONS: usize = 512;

/// The size of a socket's send buffer. The default is megabytes, which the model would fill for a client that never reads.
const SEND_BUFFER: usize = 128 << 10;

pub(super) struct Connections {
    listener: TcpListener,
    routes: Arc<Routes>,
    runtime: Runtime,
}

impl Connections {
    pub fn new(listener: std::net::TcpListener, routes: Routes) -> Result<Self> {
        // Workers are few: tokenizing takes a hundred times a prompt's bytes, which the allocator keeps for each thread.
        let runtime =
            runtime::Builder::new_current_thread().enable_all().max_blocking_threads(WORKERS).build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _within = runtime.enter();
            TcpListener::from_std(listener)?
        };
        Ok(Self { listener, routes: Arc::new(routes), runtime })
    }

    /// Serves until `stop`'s sender is dropped or the scheduler has stopped, and then stops the scheduler.
    pub fn serve(self, stop: oneshot::Receiver<()>) {
        let Self { listener, routes, runtime } = self;
        runtime.block_on(async {
            // Each open connection holds a receiver.
            let open = watch::Sender::new(());
            tokio::select! {
                () = accept(listener, &routes, &open) => {}
                () = routes.queue.closed() => {}
                _ = stop => {}
            }
            open.send_replace(());
            let is_cut = timeout(routes.options.grace, open.closed()).await.is_err();
            routes.queue.quit();
            if is_cut {
                // The requests that outlasted the grace period get a moment to send their errors.
                routes.queue.closed().await;
                let _ = timeout(Duration::from_secs(1), open.closed()).await;
            }
        });
    }
}

async fn accept(listener: TcpListener, routes: &Arc<Routes>, open: &watch::Sender<()>) {
    let room = Arc::new(Semaphore::new(routes.queue.capacity + SPARE_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // The likely cause is a lack of file descriptors, which takes a while to pass.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        // Idle connections must not take all the room.
        let keep_alive = room.available_permits() > SPARE_CONNECTIONS / 2;
        let connection = serve_connection(stream, routes.clone(), keep_alive, open.subscribe());
        tokio::spawn(async move {
            connection.await;
            drop(permit);
        });
    }
}

async fn serve_connection(
    mut stream: TcpStream,
    routes: Arc<Routes>,
    keep_alive: bool,
    mut stopping: watch::Receiver<()>,
) {
    // Without Nagle's algorithm, each token is sent at once.
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(&stream).set_send_buffer_size(SEND_BUFFER);
    let client_timeout = routes.options.timeout;
    let service = service_fn(move |request| {
        let response = routes.clone().respond(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout).keep_alive(keep_alive);
    {
        let mut socket = TimeoutWriter::new(&mut stream);
        socket.set_timeout(Some(client_timeout));
        let socket = pin!(socket);
        // A connection's error is ignored: it means that the client left, stalled or does not speak HTTP.
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            _ = &mut connection => {}
            _ = stopping.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    drop(stopping);
    let _ = stream.shutdown().await;
    // Closing with bytes unread resets the connection, and a client that is still sending would lose its 413.
    let _ = timeout(Duration::from_secs(5), tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
