//! Convolutions on integer weights and activations.

use mila::nn::{Formats, LayerConfig, LoadOptions, QuantizationProfile, Site};
use mila::{Format, OperationKind, Result, prelude::*};
use serde_json::{Value, json};

use crate::common::runs::Scratch;
use crate::common::{assert_close, assert_refused, cpu, every_isa, randomise};
use crate::values;

const INPUT: [usize; 4] = [2, 64, 5, 6];

fn configs() -> [Value; 3] {
    let conv = |kind, groups| json!({"type": kind, "in_channels": 64, "out_channels": 64, "kernel_size": 3, "stride": 2, "groups": groups});
    [conv("conv2d", 1), conv("conv2d", 64), conv("conv_transpose2d", 2)]
}

fn declared(config: &Value, formats: Formats, device: &Device) -> Result<Box<dyn Layer>> {
    let layer = serde_json::from_value::<LayerConfig>(config.clone())?.declare(&Site::default(), device)?;
    randomise(&layer, DType::F32);
    layer.quantize(&QuantizationProfile::new(formats))?;
    Ok(layer)
}

fn output(layer: &mut dyn Layer, build: Build, device: &Device) -> Result<Vec<f64>> {
    let mut y = layer.build(build.poisoned())?.new_output()?;
    layer.forward(&values("x", Shape::from(INPUT).with_size(0, 1), DType::F32, device), &mut y)?;
    y.to_vec()
}

#[test]
fn inference_runs_on_the_codes_that_training_sees_and_a_file_keeps() -> Result<()> {
    let scratch = Scratch::new();
    for (config, (format, error)) in configs()
        .iter()
        .flat_map(|config| [(Format::INT8, 0.02), (Format::INT4, 0.3)].map(|format| (config, format)))
    {
        let label = format!("{config} in {format:?}");
        let floats =
            output(&mut *declared(config, Formats::default(), &cpu())?, Build::evaluation(INPUT), &cpu())?;
        let rounded = output(
            &mut *declared(config, Formats::weights(format), &cpu())?,
            Build::training(INPUT),
            &cpu(),
        )?;
        assert_close(&rounded, &floats, error, &label);
        assert_ne!(rounded, floats);
        for (_, device) in every_isa() {
            // By default, int4 weights would take activations of only 8 bits.
            let mut formats = Formats::weights(format);
            formats.forward_math = Some(serde_json::from_value(json!("int14"))?);
            let mut layer = declared(config, formats, &device)?;
            let got = output(&mut *layer, Build::evaluation(INPUT), &device)?;
            assert_close(&got, &rounded, 2e-3, &label);
            let mut by_default = declared(config, Formats::weights(format), &device)?;
            assert_close(
                &output(&mut *by_default, Build::evaluation(INPUT), &device)?,
                &rounded,
                0.02,
                &label,
            );
            assert!(by_default.get_parameter("weight")?.is_packed());
            assert!(layer.operations().iter().any(|(_, info)| info.kind != OperationKind::Traced));

            let path = scratch.path("weights.safetensors");
            mila::write_safetensors(&path, &layer.stored_state_dict()?)?;
            let mut loaded = declared(config, formats, &device)?;
            loaded.load_state_dict(&mila::read_safetensors(&path, &device)?, &LoadOptions::strict())?;
            assert_eq!(output(&mut *loaded, Build::evaluation(INPUT), &device)?, got, "{label}");
        }
    }
    Ok(())
}

#[test]
fn inference_can_round_its_activations_to_int8() -> Result<()> {
    for config in &configs() {
        for (_, device) in every_isa() {
            let mut formats = Formats::weights(Format::INT8);
            let exact = output(&mut *declared(config, formats, &device)?, Build::evaluation(INPUT), &device)?;
            formats.forward_math = Some(Format::INT8);
            let mut layer = declared(config, formats, &device)?;
            let got = output(&mut *layer, Build::evaluation(INPUT), &device)?;
            assert_close(&got, &exact, 0.02, &config.to_string());
            assert_ne!(got, exact);
            assert_refused(layer.build(INPUT), "integer math only in inference");
        }
    }
    Ok(())
}
