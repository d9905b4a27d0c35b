//! Quantized models on disk: quantization-aware training (QAT), saving, loading and damage.

use mila::nn::{Depth, Residency};
use mila::prelude::*;
use mila::{Footprint, Format, LanguageModel, OpenOptions, Sampling, TrainConfig};

use crate::common::runs::Scratch;
use crate::common::{assert_refused, cpu, root, threads};

const WIDE: [&str; 2] = ["model.width=66", "model.block.mlp.hidden=130"];

fn open(path: std::path::PathBuf, weights: Option<Format>, residency: Residency) -> LanguageModel {
    let mut options = OpenOptions::default();
    options.weights = weights;
    options.residency = residency;
    LanguageModel::open_with(path, &options, &cpu()).unwrap()
}

fn logprobs(model: &mut LanguageModel) -> Vec<f32> {
    let prompt = model.encode("the").unwrap();
    model.generate(&[prompt], &Sampling::greedy(4), |_, _| Ok(())).unwrap().completions.remove(0).logprobs
}

#[test]
fn a_run_with_storage_saves_packed_weights_and_checkpoints_its_masters() {
    let scratch = Scratch::new();
    scratch.train("plain", &WIDE).unwrap();
    let size = |name: &str| scratch.read(&format!("{name}/model.safetensors")).len() as f64;
    // Packs pad their rows to whole panels, so memory is compared with memory.
    let resident = |model: &LanguageModel| model.model().resident_bytes() as f64;
    let plain = resident(&open(scratch.path("plain"), None, Residency::Packed));
    for (storage, share) in [("int4", 0.27), ("int8", 0.42), ("bf16", 0.55)] {
        let profile = format!("model.quantization.weight_storage={storage}");
        let mut trained = scratch.train(storage, &[WIDE[0], WIDE[1], &profile]).unwrap();
        let checkpoint = format!("{storage}/checkpoints/step-00000010");
        assert!(
            size(storage) < share * size("plain") && size(&checkpoint) == size("plain"),
            "{storage}: {}",
            size(storage) / size("plain")
        );

        let [mut saved, mut from_masters] =
            [storage, &checkpoint].map(|name| open(scratch.path(name), None, Residency::Packed));
        assert_eq!(logprobs(&mut saved), logprobs(&mut from_masters), "{storage}");
        let near = logprobs(&mut saved)
            .into_iter()
            .zip(logprobs(&mut trained.model))
            .all(|(a, b)| (a - b).abs() < 5e-3);
        assert!(near, "{storage}");
        assert!(resident(&saved) < share * plain, "{storage}: {}", resident(&saved) / plain);
    }
}

#[test]
fn stochastic_runs_resume_bit_for_bit_at_any_thread_count() {
    let scratch = Scratch::new();
    let profile = r#"model.quantization={"all": {"bits": 6, "rounding": "stochastic", "seed": 3}}"#;
    let changes = [WIDE[0], WIDE[1], "train.batch=40", profile];
    mila::train(&scratch.config(&changes), &scratch.options("whole"), &threads(3), |_| {}).unwrap();
    scratch.resume("parts", &changes, Some(7)).unwrap();
    scratch.resume("parts", &changes, None).unwrap();
    scratch.assert_same_run("whole", "parts");
    let losses: Vec<f64> =
        scratch.metrics("whole").iter().map(|line| line["loss"].as_f64().unwrap()).collect();
    assert!(losses[9] < 0.9 * losses[0], "{losses:?}");
}

#[test]
fn a_model_that_is_quantized_while_loading_saves_reloads_and_is_evicted_exactly() {
    let scratch = Scratch::new();
    scratch.train("run", &WIDE).unwrap();
    let exact = logprobs(&mut open(scratch.path("run"), None, Residency::Packed));
    for (format, apart) in [(Format::INT8, 0.05), (Format::INT4, 0.5)] {
        let mut model = open(scratch.path("run"), Some(format), Residency::Packed);
        let name = format.to_string();
        let expected = logprobs(&mut model);
        let parameters = model.model().named_parameters(Depth::All);
        assert!(
            expected != exact && (expected[0] - exact[0]).abs() < apart,
            "{format}: {expected:?} against {exact:?}"
        );
        assert!(
            parameters
                .iter()
                .all(|(_, parameter)| parameter.is_packed() == (parameter.spec().shape.len() > 1))
        );

        model.save(scratch.path(&name)).unwrap();
        for mut again in
            [None, Some(format)].map(|weights| open(scratch.path(&name), weights, Residency::OnDisk))
        {
            assert_eq!(logprobs(&mut again), expected);
            assert!(again.model().evict_weights() > 0 && again.model().resident_bytes() == 0);
            assert_eq!(logprobs(&mut again), expected);
        }
        assert!(model.model().evict_weights() > 0 && logprobs(&mut model) == expected);
        // As floats it is the same model, but for the rounding of activations.
        let widened = logprobs(&mut open(scratch.path(&name), Some(DType::F32.into()), Residency::Packed));
        assert!((widened[0] - expected[0]).abs() < 5e-3);

        let file = scratch.read(&format!("{name}/model.safetensors"));
        let payload = file.len() - 8 - u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        let mut train = TrainConfig::default();
        train.sequence = 8;
        assert_eq!(Footprint::of(model.model(), &train).unwrap().weight_bytes, payload);
    }
}

#[test]
fn fine_tuning_takes_the_configs_profile_or_else_the_models() {
    let scratch = Scratch::new();
    scratch.train("base", &[]).unwrap();
    for (from, to, changes) in
        [("base", "first", &["model.quantization.weight_storage=int4"][..]), ("first", "second", &[])]
    {
        let mut options = scratch.options(to);
        options.init = Some(scratch.path(from));
        mila::train(&scratch.config(changes), &options, &cpu(), |_| {}).unwrap();
        let tuned = open(scratch.path(to), None, Residency::OnDisk);
        assert_eq!(
            tuned.model().get_parameter("blocks.0.mlp.up.weight").unwrap().storage(),
            Some(Format::INT4)
        );
    }
}

#[test]
fn a_damaged_quantized_file_is_refused() {
    let scratch = Scratch::new();
    scratch.train("run", &["model.quantization.weight_storage=int8"]).unwrap();
    let sound = scratch.read("run/model.safetensors");
    let replaced = |from: &str, to: &str| {
        let mut bytes = sound.clone();
        let at = sound.windows(from.len()).position(|part| part == from.as_bytes()).unwrap();
        bytes[at..at + to.len()].copy_from_slice(to.as_bytes());
        bytes
    };
    let mut overflowing = sound.clone();
    overflowing[sound.len() - 200..].fill(0x7f);
    let table = [
        (replaced(r#"bits\":8"#, r#"bits\":4"#), "it needs `"),
        (replaced(r#"bits\":8"#, r#"bits\":9"#), "from 2 to 8 bits"),
        (replaced(".scales", ".scalez"), ".scales` of F32"),
        (overflowing, "a multiplier is out of range"),
    ];
    for (bytes, cause) in table {
        scratch.write("run/model.safetensors", bytes);
        assert_refused(LanguageModel::open(scratch.path("run"), &cpu()), cause);
    }
}

/// The sample's weights were saved both as codes and as the floats that those stand for.
#[test]
fn the_stored_sample_still_means_the_same_weights() {
    let folder = root().join("tests/fixtures/formats/version-1-quantized");
    let model = open(folder.clone(), None, Residency::Packed);
    let floats = mila::read_safetensors(folder.join("floats.safetensors"), &cpu()).unwrap();
    let ours = model.model().state_dict().unwrap();
    assert!(
        ours.len() == floats.len()
            && model.model().get_parameter("blocks.0.mlp.up.weight").unwrap().is_packed()
    );
    for name in floats.names() {
        assert_eq!(
            ours.get(name).unwrap().to_vec::<f32>().unwrap(),
            floats.get(name).unwrap().to_vec::<f32>().unwrap(),
            "{name}"
        );
    }
}
