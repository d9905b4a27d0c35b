//! A hub on loopback that serves one folder as `acme/tiny`, with its large files behind a redirect.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use sha2::{Digest, Sha256};

use crate::*;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    /// Each request's line and headers, in lower case.
    pub requests: Vec<String>,
    pub token: Option<&'static str>,
    /// What `main` stands for, if not `COMMIT`.
    pub commit: Option<&'static str>,
    /// Each is a part of a request, and the status with any headers that the next such request gets.
    pub failures: Vec<(&'static str, &'static str)>,
    /// The next downloads of a large file end at these bytes.
    pub cuts: VecDeque<usize>,
    /// Where `acme/old` has moved to, if not to a path on this hub.
    pub moved_to: Option<String>,
    /// Whether the file server asks for the token too.
    pub guards_store: bool,
    pub corrupts: bool,
    pub ignores_ranges: bool,
    pub etag: Option<&'static str>,
}

pub struct Hub {
    pub url: String,
    pub files: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serve(files: TempDir) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::<Mutex<State>>::default();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let own = url.clone();
        let folder = files.path().to_owned();
        let shared = state.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                answer(client, &own, &folder, &mut shared.lock().unwrap());
            }
        });
        Self { url, files, state }
    }

    /// Its address in a spelling that is not exempt from proxies, and needs no look-up.
    pub fn alias(&self) -> String {
        self.url.replace("127.0.0.1", "127.1")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn answer(mut client: TcpStream, url: &str, folder: &Path, state: &mut State) {
    let lines: Vec<_> =
        BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = lines.join("\n").to_lowercase();
    let header = |name: &str| request.lines().find_map(|line| line.strip_prefix(name));
    let (method, path) =
        request.split_once(' ').map(|(method, rest)| (method, rest.split(' ').next().unwrap())).unwrap();
    let (place, file) = path.rsplit_once('/').unwrap();
    let mut body = fs::read(folder.join(file)).unwrap_or_default();
    let size = body.len();
    let hash = format!("{:x}", Sha256::digest(&body));
    let commit = state.commit.unwrap_or(COMMIT);
    let known =
        ["main", "v1", commit].iter().any(|revision| place == format!("/acme/tiny/resolve/{revision}"));
    let about = format!("X-Repo-Commit: {commit}\r\n");
    let is_allowed = header("authorization: bearer ") == state.token;
    let failure = state.failures.iter().position(|(part, _)| request.contains(part));
    let head = if let Some(index) = failure {
        body.clear();
        format!("{}\r\nContent-Length: 0", state.failures.remove(index).1)
    } else if place == "/store" && (is_allowed || !state.guards_store) {
        let from = header("range: bytes=")
            .filter(|_| !state.ignores_ranges)
            .map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        body[size - 1] ^= u8::from(state.corrupts);
        body = body[from..state.cuts.pop_front().unwrap_or(size)].to_vec();
        format!(
            "{}\r\nContent-Length: {}",
            if from > 0 { "206 Partial Content" } else { "200 OK" },
            size - from
        )
    } else if known && size > 0 && is_allowed && !file.ends_with(".safetensors") {
        format!(
            "200 OK\r\n{about}ETag: W/\"{}\"\r\nContent-Length: {size}",
            state.etag.unwrap_or(&hash[..40])
        )
    } else {
        body.clear();
        let status = match path.strip_prefix("/acme/old/") {
            _ if !is_allowed => "401 Unauthorized".into(),
            Some(rest) => format!(
                "307 Temporary Redirect\r\nLocation: {}/acme/tiny/{rest}",
                state.moved_to.as_deref().unwrap_or("")
            ),
            None if !place.starts_with("/acme/tiny/") => "404 Not Found".into(),
            None if !known => "404 Not Found\r\nX-Error-Code: RevisionNotFound".into(),
            None if size == 0 => format!("404 Not Found\r\n{about}X-Error-Code: EntryNotFound"),
            None => format!(
                "302 Found\r\n{about}X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {size}\r\nLocation: {url}/store/{file}"
            ),
        };
        format!("{status}\r\nContent-Length: 0")
    };
    let _ = write!(client, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
    let _ = client.write_all(if method == "get" { &body } else { &[] });
    state.requests.push(request);
}
