//! Data given by URL: fetched once, checked, and kept under its hash.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::id_file;
use crate::files;

/// The file in `cache` that has the given hash, fetched from `url` if it is missing or damaged.
pub(super) fn fetch(url: &str, sha256: &str, cache: &Path, note: &mut dyn FnMut(&str)) -> Result<PathBuf> {
    let expected = sha256.to_ascii_lowercase();
    let mut path = cache.join(&expected);
    if url.split(['?', '#']).next().is_some_and(|name| id_file::has_extension(Path::new(name))) {
        path.set_extension("bin");
    }
    if File::open(&path)
        .and_then(|file| copy_and_hash(file, &mut io::sink()))
        .is_ok_and(|got| got == expected)
    {
        return Ok(path);
    }
    note(&format!("fetching {url}"));
    save(url, &expected, cache, &path).with_context(|| {
        format!("can't fetch {url} (fetch it by hand and pass --data PATH, or save it as {})", path.display())
    })?;
    Ok(path)
}

fn save(url: &str, expected: &str, cache: &Path, path: &Path) -> Result<()> {
    let body = open(url)?;
    fs::create_dir_all(cache)
        .with_context(|| format!("can't create {}; set MILA_CACHE to another folder", cache.display()))?;
    files::write_atomically(path, |out| {
        let got = copy_and_hash(body, out)?;
        ensure!(got == expected, "what arrived has the SHA-256 {got}, and the config expects {expected}");
        Ok(())
    })
}

fn copy_and_hash(mut from: impl Read, to: &mut dyn Write) -> io::Result<String> {
    let (mut hash, mut block) = (Sha256::new(), Vec::new());
    while from.by_ref().take(1 << 16).read_to_end(&mut block)? > 0 {
        hash.update(&block);
        to.write_all(&block)?;
        block.clear();
    }
    Ok(format!("{:x}", hash.finalize()))
}

#[cfg(feature = "download")]
fn open(url: &str) -> Result<impl Read> {
    Ok(crate::http::agent(url, crate::http::PATIENCE)?.get(url).call()?.into_body().into_reader())
}

#[cfg(not(feature = "download"))]
fn open(_url: &str) -> Result<io::Empty> {
    anyhow::bail!("mila was built without its `download` feature")
}

#[cfg(all(test, feature = "download"))]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;

    const HASH_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    const ABC: &str = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc";

    /// The address of a loopback server that gives `response` to every request.
    fn serve(response: &'static str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                client.write_all(response.as_bytes()).unwrap();
            }
        });
        url
    }

    #[test]
    fn a_file_is_fetched_once_and_again_if_damaged() {
        let (folder, url) = (tempfile::tempdir().unwrap(), serve(ABC) + "/ids.BIN?download=1");
        let (cache, mut fetches) = (folder.path().join("data"), 0);
        let path = cache.join(format!("{HASH_OF_ABC}.bin"));
        for (damage, expected) in [(false, 1), (false, 1), (true, 2)] {
            if damage {
                fs::write(&path, "ab").unwrap();
            }
            assert_eq!(
                fetch(&url, &HASH_OF_ABC.to_uppercase(), &cache, &mut |_| fetches += 1).unwrap(),
                path
            );
            assert_eq!((fs::read_to_string(&path).unwrap().as_str(), fetches), ("abc", expected));
        }
    }

    #[test]
    fn failures_give_the_fix_and_keep_nothing() {
        let cases = [
            ("HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "404"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nxyz", "has the SHA-256 3608bca1"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nab", "can't fetch"),
        ];
        for (response, cause) in cases {
            let cache = tempfile::tempdir().unwrap();
            let error = fetch(&serve(response), HASH_OF_ABC, cache.path(), &mut |_| {}).unwrap_err();
            let message = format!("{error:#}");
            assert!(message.contains(cause) && message.contains("by hand and pass --data"), "{message}");
            assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
        }
    }
}
