//! The hub and data URLs over a network that is busy, broken, redirected or behind a proxy.

use std::net::TcpListener;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::hub::Scene;
use crate::mock::Hub;
use crate::proxy::Proxy;
use crate::*;

const BUSY: &str = "429 Too Many Requests\r\nRetry-After: 0";

#[test]
fn a_busy_hub_is_asked_five_times_more() {
    let scene = Scene::llama();
    scene.hub.state().failures = vec![("", BUSY); 6];
    scene.generate("acme/tiny", &[]).assert_refused(&["error: 127.0.0.1 answers 429"]);
    assert_eq!(scene.requests(""), 6);

    let parts = ["config.json", "tokenizer.json", "model.safetensors", "/store/"];
    scene.hub.state().failures =
        parts.iter().flat_map(|&part| [(part, BUSY), (part, "503 Down\r\nRetry-After: 0")]).collect();
    assert_eq!(scene.assert_loads("acme/tiny", &[]).stderr.matches("trying again in 0 s").count(), 8);
}

#[test]
fn a_cut_download_carries_on() {
    for ignores_ranges in [false, true] {
        let scene = Scene::llama();
        // More cuts than there are retries, but each try comes further.
        scene.hub.state().cuts = (1..=8).map(|count| 1000 * count).collect();
        scene.hub.state().ignores_ranges = ignores_ranges;
        assert_says(&scene.assert_loads("acme/tiny", &[]).stderr, &["cut after 5000 of"]);
        assert_eq!((scene.requests("/store/"), scene.requests("range: bytes=5000-")), (9, 2));
    }
}

#[test]
fn a_download_that_comes_no_further_is_left_for_the_next_command() {
    let scene = Scene::llama();
    scene.hub.state().cuts = [5000; 6].into();
    scene
        .generate("acme/tiny", &[])
        .assert_refused(&["error: can't download model.safetensors", "run the command again"]);
    scene.assert_loads("acme/tiny", &[]);
    assert_eq!((scene.requests("/store/"), scene.requests("range: bytes=5000-")), (1, 2));
}

#[test]
fn an_absolute_redirect_is_followed_and_takes_the_token_to_no_other_server() {
    let other = Hub::serve(Checkpoint::of("llama").write());
    for stays in [true, false] {
        let scene = Scene::llama();
        scene.hub.state().token = Some("made-up");
        scene.hub.state().moved_to = Some(if stays { &scene.hub.url } else { &other.url }.clone());
        scene.assert_loads("acme/old", &[("HF_TOKEN", "made-up")]);
    }
    let requests = other.state().requests.concat();
    assert!(requests.contains("/store/") && !requests.contains("made-up"));
}

#[test]
fn a_cached_model_opens_after_one_try_of_a_hub_that_fails() -> Result<()> {
    let scene = Scene::llama();
    scene.assert_loads("acme/tiny", &[]);
    for failure in [BUSY, "401 Unauthorized", "404 Not Found", "200 A portal"] {
        scene.hub.state().failures.push(("", failure));
        assert_says(&scene.assert_loads("acme/tiny", &[]).stderr, &["using the cached commit 0123456"]);
        assert_eq!(scene.requests(""), 1);
    }
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", silent.local_addr()?);
    let said =
        scene.assert_loads("acme/tiny", &[("HF_ENDPOINT", &endpoint), ("HF_HUB_ETAG_TIMEOUT", "1")]).stderr;
    assert!(said.contains("timeout") && !said.contains("trying again"), "{said}");
    Ok(())
}

/// Fetches the model, and then a file of the hub as data, with a password in each URL.
fn fetch_both(scene: &Scene, variables: &[(&str, &str)]) -> Result<[(command::Ran, usize); 2]> {
    let endpoint = scene.hub.alias().replace("://", "://me:SECRET@");
    let variables = [&[("HF_ENDPOINT", &*endpoint), ("MILA_CACHE", "cache")], variables].concat();
    let model = (scene.generate("acme/tiny", &variables), scene.requests(""));
    let sha256 = format!("{:x}", Sha256::digest("some text ".repeat(9)));
    fs::write(scene.hub.files.path().join("a.txt"), "some text ".repeat(9))?;
    let data = json!({"url": format!("{endpoint}/store/a.txt"), "sha256": sha256});
    let data =
        (scene.run(&format!("prepare quickstart --set data.train={data}"), &variables), scene.requests(""));
    assert!(!model.0.stderr.contains("SECRET") && !data.0.stderr.contains("SECRET"));
    Ok([model, data])
}

#[cfg(unix)]
#[test]
fn every_request_goes_through_the_proxy() -> Result<()> {
    for (variable, scheme, exempt) in [
        ("ALL_PROXY", "socks5://", ""),
        ("all_proxy", "socks5h://", "other.invalid"),
        ("HTTP_PROXY", "http://me:SECRET@", ""),
        ("http_proxy", "", ""),
        ("ALL_PROXY", "socks5://", "127.1"),
    ] {
        let scene = Scene::llama();
        let proxy = Proxy::to(Some(scene.hub.url["http://".len()..].parse()?));
        let address = format!("{scheme}{}", proxy.address);
        let [(model, for_model), (data, for_data)] =
            fetch_both(&scene, &[(variable, &address), ("NO_PROXY", exempt)])?;
        assert!(model.succeeded && data.succeeded, "{address}: {}{}", model.stderr, data.stderr);
        // The one request for the file server names it as 127.0.0.1, which is always exempt.
        assert_eq!(
            proxy.clients(),
            if exempt == "127.1" { 0 } else { for_model + for_data - 1 },
            "{address}"
        );
    }
    Ok(())
}

#[test]
fn a_proxy_that_fails_is_not_bypassed() -> Result<()> {
    let scene = Scene::llama();
    let proxy = Proxy::to(None);
    for (scheme, cause) in [("http", "through the proxy in ALL_PROXY"), ("gopher", "ALL_PROXY is no proxy")] {
        let address = format!("{scheme}://me:SECRET@{}", proxy.address);
        for (ran, requests) in fetch_both(&scene, &[("ALL_PROXY", &address)])? {
            ran.assert_refused(&[cause]);
            assert_eq!(requests, 0);
        }
    }
    Ok(())
}
