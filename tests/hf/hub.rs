//! Models by name, from a mock of the hub.

use serde_json::json;

use crate::command::{Ran, mila};
use crate::mock::{COMMIT, Hub};
use crate::*;

const GENERATE: &str = "--prompt-ids 5,6,7 --temperature 0 --max-tokens 4 --ignore-eos";
const REPOSITORY: &str = ".cache/huggingface/hub/models--acme--tiny";

/// A hub, and a user with an empty home.
pub struct Scene {
    pub hub: Hub,
    pub home: TempDir,
}

impl Scene {
    pub fn new(files: TempDir) -> Self {
        Self { hub: Hub::serve(files), home: tempfile::tempdir().unwrap() }
    }

    pub fn llama() -> Self {
        Self::new(Checkpoint::of("llama").write())
    }

    pub fn run(&self, line: &str, variables: &[(&str, &str)]) -> Ran {
        self.hub.state().requests.clear();
        mila(self.home.path(), line, &[&[("HF_ENDPOINT", &*self.hub.url)], variables].concat())
    }

    pub fn generate(&self, name: &str, variables: &[(&str, &str)]) -> Ran {
        self.run(&format!("generate {name} {GENERATE}"), variables)
    }

    /// Checks that the model arrives, and computes what the served folder does.
    #[track_caller]
    pub fn assert_loads(&self, name: &str, variables: &[(&str, &str)]) -> Ran {
        let ran = self.generate(name, variables);
        let local = mila(self.hub.files.path(), &format!("generate . {GENERATE}"), &[]);
        assert_eq!(ran.json()["logprobs"], local.json()["logprobs"]);
        ran
    }

    pub fn requests(&self, with: &str) -> usize {
        self.hub.state().requests.iter().filter(|request| request.contains(with)).count()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(REPOSITORY).join(path)
    }
}

#[test]
fn a_model_is_fetched_once_into_the_standard_layout() -> Result<()> {
    for files in [Checkpoint::of("llama").write(), Checkpoint::of("mixtral").write_sharded()] {
        let scene = Scene::new(files);
        assert_says(
            &scene.assert_loads("acme/tiny", &[]).stderr,
            &["fetching config.json", ".safetensors ("],
        );
        assert_eq!(fs::read_to_string(scene.cached("refs/main"))?, COMMIT);
        assert!(scene.cached(&format!(".no_exist/{COMMIT}/tokenizer.json")).exists());
        for served in fs::read_dir(&scene.hub.files)?.flatten() {
            let cached = scene.cached("snapshots").join(COMMIT).join(served.file_name());
            assert_eq!(fs::read(&cached)?, fs::read(served.path())?);
            assert!(cfg!(windows) || cached.read_link()?.starts_with("../../blobs"));
        }
        // A branch may have moved on, and a commit can't.
        for (name, requests) in [("acme/tiny", 1), (&format!("acme/tiny@{COMMIT}"), 0)] {
            assert_eq!(scene.assert_loads(name, &[]).stderr, "");
            assert_eq!(scene.requests(""), requests);
        }
        scene.assert_loads("acme/tiny@v1", &[]);
        assert_eq!((scene.requests("resolve/v1"), scene.requests("get ")), (1, 0));
    }
    Ok(())
}

#[test]
fn the_variables_choose_the_cache() {
    for (variables, folder) in [
        (&[("XDG_CACHE_HOME", "x")][..], "x/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "x"), ("HF_HOME", "~/h")], "h/hub"),
        (&[("HF_HOME", "h"), ("HF_HUB_CACHE", "c")], "c"),
    ] {
        let scene = Scene::llama();
        scene.assert_loads("acme/tiny", variables);
        assert!(scene.home.path().join(folder).join("models--acme--tiny/refs/main").exists(), "{folder}");
    }
}

#[test]
fn offline_only_the_cache_is_used() -> Result<()> {
    let scene = Scene::llama();
    let offline = [("HF_HUB_OFFLINE", "1")];
    scene.generate("acme/tiny", &offline).assert_refused(&["no folder acme/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(scene.requests(""), 0);
    // As Python leaves it where there are no links, having loaded the model alone.
    let snapshot = scene.cached(&format!("snapshots/{COMMIT}"));
    fs::create_dir_all(&snapshot)?;
    fs::create_dir_all(scene.cached("refs"))?;
    fs::write(scene.cached("refs/main"), COMMIT)?;
    for file in ["config.json", "model.safetensors"] {
        fs::copy(scene.hub.files.path().join(file), snapshot.join(file))?;
    }
    scene.assert_loads("acme/tiny", &offline);
    assert_eq!(scene.requests(""), 0);
    scene.assert_loads("acme/tiny", &[]);
    assert_eq!((scene.requests("/tokenizer.json"), scene.requests("get ")), (1, 0));
    Ok(())
}

#[test]
fn the_token_reaches_the_hub_and_not_the_file_server() -> Result<()> {
    let scene = Scene::llama();
    scene.hub.state().token = Some("made-up");
    scene.generate("acme/tiny", &[]).assert_refused(&["401", "gated or private", "HF_TOKEN"]);
    scene.assert_loads("acme/tiny", &[("HF_TOKEN", "made-up")]);
    assert_eq!((scene.requests("/store/"), scene.requests("made-up")), (1, scene.requests("/resolve/")));

    // A stored token, and a repository that was renamed.
    fs::write(scene.home.path().join(".cache/huggingface/token"), "made-up\n")?;
    scene.assert_loads("acme/old", &[]);

    let scene = Scene::llama();
    scene.hub.state().token = Some("made-up");
    scene.hub.state().guards_store = true;
    scene.assert_loads("acme/tiny", &[("HUGGING_FACE_HUB_TOKEN", "made-up")]);
    Ok(())
}

#[test]
fn a_token_can_be_withheld() -> Result<()> {
    let scene = Scene::llama();
    fs::write(scene.home.path().join("token"), "made-up")?;
    for token in [("HF_TOKEN", "made-up"), ("HUGGING_FACE_HUB_TOKEN", "made-up"), ("HF_TOKEN_PATH", "token")]
    {
        scene.assert_loads("acme/tiny", &[token, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]);
        assert!(scene.requests("") > 0 && scene.requests("authorization") == 0);
    }
    Ok(())
}

#[test]
fn a_partly_filled_cache_is_completed_and_a_bare_404_is_forgotten() -> Result<()> {
    let scene = Scene::llama();
    let template = scene.cached(&format!("snapshots/{COMMIT}/chat_template.jinja"));
    fs::write(scene.hub.files.path().join("chat_template.jinja"), "{{ messages }}")?;
    scene.hub.state().failures.push(("chat_template", "404 Not Found"));
    assert_says(
        &scene.assert_loads("acme/tiny", &[]).stderr,
        &["has not said whether acme/tiny has chat_template"],
    );
    assert!(!template.exists());
    for name in ["acme/tiny", &format!("acme/tiny@{COMMIT}")] {
        scene.hub.state().failures.push(("config.json", "429 Busy\r\nRetry-After: 0"));
        scene.assert_loads(name, &[]);
        assert_eq!(fs::read_to_string(&template)?, "{{ messages }}");
        assert_eq!(scene.requests("safetensors"), 0);
        // As a program leaves it that never asked for the file.
        fs::remove_file(&template)?;
    }
    Ok(())
}

#[test]
fn a_newer_commit_takes_the_old_ones_place_once_it_is_whole() -> Result<()> {
    const NEWER: &str = "89abcdef0123456789abcdef0123456789abcdef";
    let scene = Scene::llama();
    let old = scene.assert_loads("acme/tiny", &[]).json();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture("qwen2").join(file), scene.hub.files.path().join(file))?;
    }
    scene.hub.state().commit = Some(NEWER);
    scene.run("inspect acme/tiny", &[]).json();
    scene.hub.state().failures.push(("/store/", "410 Gone"));
    scene.generate("acme/tiny", &[]).assert_refused(&["410", &format!("acme/tiny@{COMMIT}")]);
    assert_eq!(scene.generate("acme/tiny", &[("HF_HUB_OFFLINE", "1")]).json()["logprobs"], old["logprobs"]);

    assert_ne!(scene.assert_loads("acme/tiny", &[]).json()["logprobs"], old["logprobs"]);
    assert_eq!(fs::read_to_string(scene.cached("refs/main"))?, NEWER);
    assert_eq!(scene.generate(&format!("acme/tiny@{COMMIT}"), &[]).json()["logprobs"], old["logprobs"]);
    Ok(())
}

#[test]
fn a_mirror_may_tag_a_file_with_an_md5() {
    for tag in ["0123456789abcdef0123456789abcdef", "0123456789ABCDEF0123456789ABCDEF"] {
        let scene = Scene::llama();
        scene.hub.state().etag = Some(tag);
        scene.run("inspect acme/tiny", &[]).json();
        assert!(scene.cached(&format!("blobs/{tag}")).is_file());
    }
}

#[test]
fn a_corrupt_download_is_not_kept() {
    let scene = Scene::llama();
    scene.hub.state().corrupts = true;
    scene.generate("acme/tiny", &[]).assert_refused(&["SHA-256"]);
    scene.hub.state().corrupts = false;
    scene.assert_loads("acme/tiny", &[]);
}

#[test]
fn weights_are_fetched_only_when_they_will_be_used() {
    let scene = Scene::llama();
    assert_eq!(scene.run("inspect acme/tiny", &[]).json(), mila(&fixture("llama"), "inspect .", &[]).json());
    assert_eq!(scene.requests("safetensors"), 0);

    let scene = Scene::new(Checkpoint::of("llama").with(json!({ "model_type": "gemma" })).write());
    scene
        .generate("acme/tiny", &[])
        .assert_refused(&["error: can't open the model acme/tiny: `model_type` is `gemma`"]);
    assert_eq!(scene.requests("safetensors"), 0);
}

#[test]
fn fine_tuning_fetches_too() -> Result<()> {
    let scene = Scene::llama();
    fs::write(scene.home.path().join("ids.bin"), [3, 0].repeat(200))?;
    let ran = scene.run(
        "train quickstart --init acme/tiny --data ids.bin --set train.steps=1 --set train.sequence=8",
        &[],
    );
    assert_eq!(ran.json()["steps"], 1);
    assert_says(&ran.stderr, &["fetching model.safetensors"]);
    Ok(())
}

#[test]
fn failures_name_the_cause() -> Result<()> {
    let scene = Scene::llama();
    scene.generate("acme/typo", &[]).assert_refused(&["error: the hub has no config.json", "check the name"]);
    scene
        .generate("acme/tiny@v9", &[])
        .assert_refused(&["error: `acme/tiny` has no branch, tag or commit `v9`"]);
    fs::create_dir(scene.home.path().join("runs"))?;
    for path in ["runs/typo", "typo", "./acme/tiny", "acme/tiny/more", "acme/..", "acme/tiny@../x"] {
        scene.generate(path, &[]).assert_refused(&[&format!("there is no folder {path};")]);
        assert_eq!(scene.requests(""), 0);
    }
    scene.hub.state().etag = Some("../../outside");
    scene.generate("acme/tiny", &[]).assert_refused(&["check HF_ENDPOINT"]);
    assert!(!scene.home.path().join(".cache").exists());

    scene.hub.state().etag = None;
    fs::rename(
        scene.hub.files.path().join("model.safetensors"),
        scene.hub.files.path().join("pytorch_model.bin"),
    )?;
    scene.generate("acme/tiny", &[]).assert_refused(&["pytorch_model.bin", "save_pretrained"]);
    Ok(())
}

#[test]
fn what_is_no_model_of_ours_is_named_first() -> Result<()> {
    let scene = Scene::llama();
    for file in ["files/a.GGUF", "adapter/adapter_config.json"].map(|name| scene.home.path().join(name)) {
        fs::create_dir(file.parent().unwrap())?;
        fs::write(file, "{}")?;
    }
    for (model, cause) in [
        ("files/a.GGUF", "can't open the model files/a.GGUF"),
        ("files", "can't open the model files"),
        ("acme/tiny/a.gguf", "there is no file acme/tiny/a.gguf; a GGUF file must be downloaded"),
        ("adapter", "can't open the model adapter"),
        ("pythia-70m", "a hub name needs its owner, as in OWNER/pythia-70m"),
    ] {
        for ran in [scene.generate(model, &[]), scene.run(&format!("inspect {model}"), &[])] {
            ran.assert_refused(&[&format!("error: {cause}")]);
        }
    }
    fs::remove_file(scene.hub.files.path().join("config.json"))?;
    scene.generate("acme/tiny", &[]).assert_refused(&[
        "error: `acme/tiny` has no config.json",
        "GGUF",
        "adapter",
    ]);
    Ok(())
}
