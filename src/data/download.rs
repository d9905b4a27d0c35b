//! Data given by URL: fetched once, checked, and kept under its hash.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use sha2::{Digest, Sha256};

use super::id_file;
use crate::io::secrets::public_url;

/// The file in `cache` that has the given hash, fetched from `url` if it is missing or damaged.
pub(super) fn fetch(url: &str, sha256: &str, cache: &Path, note: &mut dyn FnMut(&str)) -> Result<PathBuf> {
    let expected = sha256.to_ascii_lowercase();
    let shown = public_url(url);
    let mut path = cache.join(&expected);
    if id_file::has_extension(Path::new(&shown)) {
        path.set_extension("bin");
    }
    let mut hash = Sha256::new();
    let cached = File::open(&path).and_then(|mut file| io::copy(&mut file, &mut hash));
    if cached.is_ok() && format!("{:x}", hash.finalize()) == expected {
        return Ok(path);
    }
    note(&format!("fetching {shown}"));
    save(url, &expected, cache, &path, note).map_err(|error| {
        anyhow!(
            "can't fetch {shown}: {error:#}; fetch it by hand and pass --data PATH, or save it as {}",
            path.display()
        )
    })?;
    Ok(path)
}

#[cfg(feature = "download")]
fn save(url: &str, expected: &str, cache: &Path, path: &Path, note: &mut dyn FnMut(&str)) -> Result<()> {
    use std::io::Read;

    use anyhow::{Context, bail, ensure};

    use crate::io::http::{self, Client, Extras, Retries, Transient};

    let url = http::parse(url)?;
    let client = Client::new(http::TIMEOUT);
    Retries::ALL.run(note, |_| {
        let response = client.get(&url, |_| Extras::default())?;
        match response.status() {
            status if status.is_success() => {}
            status if matches!(status.as_u16(), 401 | 403) => bail!(
                "the server answers {status}; if the URL needs a key, give it whole, as a run's config.json leaves that out"
            ),
            status => bail!("the server answers {status}"),
        }
        std::fs::create_dir_all(cache)
            .with_context(|| format!("can't create {}; set MILA_CACHE to another folder", cache.display()))?;
        let mut body = response.into_body().into_reader();
        crate::io::files::write_atomically(path, |out| {
            let mut hash = Sha256::new();
            let mut block = Vec::new();
            let cut = |error| Transient::broken(format!("the download was cut ({error})"));
            while body.by_ref().take(1 << 16).read_to_end(&mut block).map_err(cut)? > 0 {
                hash.update(&block);
                out.write_all(&block)?;
                block.clear();
            }
            let got = format!("{:x}", hash.finalize());
            ensure!(got == expected, "what arrived has the SHA-256 {got}, and the config expects {expected}");
            Ok(())
        })
    })
}

#[cfg(not(feature = "download"))]
fn save(_: &str, _: &str, _: &Path, _: &Path, _: &mut dyn FnMut(&str)) -> Result<()> {
    anyhow::bail!("mila was built without its `download` feature")
}

#[cfg(all(test, feature = "download"))]
mod tests {
    use std::fs;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    const HASH_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    const ABC: &str = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc";

    /// The address of a loopback server that gives these responses in turn, and then the last for ever.
    fn serve(responses: &[&'static str]) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let last = std::iter::repeat(responses[responses.len() - 1]);
        let responses = Vec::from(responses).into_iter().chain(last);
        std::thread::spawn(move || {
            for (mut client, response) in listener.incoming().flatten().zip(responses) {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                client.write_all(response.as_bytes()).unwrap();
            }
        });
        url
    }

    #[test]
    fn a_file_is_fetched_once_and_again_if_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let url = serve(&[ABC]) + "/ids.BIN?download=1";
        let cache = folder.path().join("data");
        let mut fetches = 0;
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
    fn a_busy_server_a_cut_and_a_redirect_are_passed() {
        let url = serve(&[
            "HTTP/1.1 429 Busy\r\nRetry-After: 0\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nab",
            "HTTP/1.1 302 Found\r\nLocation: ../b?x=[1]\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            ABC,
        ]);
        let cache = tempfile::tempdir().unwrap();
        assert_eq!(fs::read(fetch(&url, HASH_OF_ABC, cache.path(), &mut |_| {}).unwrap()).unwrap(), b"abc");
    }

    #[test]
    fn failures_give_the_fix_and_keep_nothing() {
        let cases = [
            ("HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "404"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nxyz", "has the SHA-256 3608bca1"),
            ("HTTP/1.1 503 Busy\r\nRetry-After: 0\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", "503"),
            (
                "HTTP/1.1 302 Found\r\nLocation: ftp://127.0.0.1/a?KEY\r\nContent-Length: 0\r\n\r\n",
                "redirect",
            ),
        ];
        for (response, cause) in cases {
            let cache = tempfile::tempdir().unwrap();
            let url = serve(&[response]).replace("://", "://KEY:KEY@") + "/a?KEY#KEY";
            let mut notes = String::new();
            let error = fetch(&url, HASH_OF_ABC, cache.path(), &mut |note| notes += note).unwrap_err();
            let message = format!("{notes} {error:#}");
            assert!(!message.contains("KEY"), "{message}");
            assert!(message.contains(cause) && message.contains("by hand and pass --data"), "{message}");
            assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
        }
    }
}
