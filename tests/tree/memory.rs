//! What the system sees of declaring, loading, packing and evicting.

use std::process::Command;

use crate::*;

const MB: usize = 1 << 20;

/// The process's resident memory, as `VmRSS`, or its peak, as `VmHWM`.
fn memory(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1));
    1024 * kilobytes.unwrap().parse::<usize>().unwrap()
}

/// Runs the calling test again in a process of its own, where no other test takes memory.
fn alone(measure: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    if std::env::var_os("MILA_TEST_ALONE").is_some() {
        return measure(&CpuOptions::default().threads(2).open()?);
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(std::env::current_exe()?)
        .args(["--exact", &name])
        .env("MILA_TEST_ALONE", "1")
        .output()?;
    let report = String::from_utf8(output.stdout)?;
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    Ok(())
}

#[test]
fn seventy_billion_parameters_are_declared_and_inspected_in_a_few_megabytes() -> Result<()> {
    alone(|cpu| {
        let config = r#"{"vocab": 128256, "context": 131072, "width": 8192, "layers": 80, "bias": false,
            "embedding": "embedding", "head": {"tied": false}, "block": {"norm": "rms_norm",
            "attention": {"heads": 64, "kv_heads": 8, "rope": true}, "mlp": {"hidden": 28672, "gated": true}}}"#;
        let before = memory("VmRSS");
        let mut model = Model::declare(ModelConfig::from_json(config)?, cpu)?;
        model.to(DType::BF16)?;
        assert_eq!(model.parameter_count(), 70_553_706_496);
        assert_eq!(model.parameter_spec("blocks.79.mlp.up.weight")?.bytes(), 2 * 57_344 * 8192);
        assert!(model.estimate([1, 8192])?.workspace_bytes > 1 << 30);
        let taken = memory("VmHWM") - before;
        assert!(taken < 8 * MB, "{taken}");
        Ok(())
    })
}

#[test]
fn a_loaded_weight_is_held_once_and_eviction_gives_its_memory_back() -> Result<()> {
    alone(|cpu| {
        const LAYERS: usize = 24;
        let weights = LAYERS * 4 * MB;
        let folder = tempfile::tempdir()?;
        let mut dict = StateDict::new();
        let mut layers = Sequential::new();
        let matrix = Tensor::from_fn([1024, 1024], DType::F32, cpu, |i| i as f64)?;
        for layer in 0..LAYERS {
            dict.insert(format!("{layer}.weight"), matrix.clone());
            layers = layers.then(Linear::declare(LinearConfig::new(1024, 1024).with_bias(false), cpu)?);
        }
        mila::write_safetensors(folder.path().join("state"), &dict)?;

        let before = memory("VmRSS");
        let assert_holds = |bytes: usize| {
            let now = memory("VmRSS").saturating_sub(before);
            let peak = memory("VmHWM") - before;
            assert!(now.abs_diff(bytes) < 8 * MB && peak < weights + 20 * MB, "{now} now, {peak} at most");
        };
        for residency in [Residency::Dense, Residency::Packed] {
            let dict = mila::read_safetensors(folder.path().join("state"), cpu)?;
            layers.load_state_dict(&dict, &LoadOptions::strict().residency(residency))?;
            layers.pack_weights()?;
            mila::write_safetensors(folder.path().join("copy"), &layers.state_dict()?)?;
            assert_holds(weights);
            layers.evict_weights();
            assert_holds(0);
        }
        Ok(())
    })
}
