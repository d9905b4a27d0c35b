//! Each model family, and weights in GGUF's blocks, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use mila::{LanguageModel, Result};

use crate::support::{CPU, CUDA, Place, Results, differences, disagreements, result, tolerance};

/// From the repository's root, where the hardware check runs its copy of these tests too.
const FIXTURES: &str = "tests/fixtures";

/// The logits of a prompt and of a few more tokens.
fn decode(model: &mut Model, place: &Place, vocab: usize, name: &str) -> Result<Results> {
    let plan = model.build(place.build(Build::evaluation([1, 20])))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let mut feed = |tokens| -> Result<_> {
        model.decode(&place.ids([1, tokens], "ids", vocab)?, &mut logits, cache.advance(&[(0, tokens)])?)?;
        Ok(result(format!("{name}, {tokens} tokens"), &logits))
    };
    [20, 3, 1].into_iter().map(&mut feed).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn every_family_trains_and_decodes_as_on_the_cpu() -> Result<()> {
    let folders = std::fs::read_dir(format!("{FIXTURES}/hf"))?.flatten().map(|entry| entry.path());
    let folders = Vec::from_iter(folders.filter(|path| path.is_dir()));
    assert!(folders.len() >= 16);
    for folder in folders {
        let family = folder.display().to_string();
        let faults = disagreements(DType::F32, |place| {
            let mut model = LanguageModel::open(&folder, &place.device)?.model().clone();
            let mut results = decode(&mut model, place, 37, &family)?;
            let ids = place.ids([1, 25], "ids", 37)?.to_vec::<i32>()?;
            model.build(place.build(Build::training([2, 12])))?;
            model.backpropagate(&[Batch::new(&ids[..24], &ids[1..], 12, &place.device)?])?;
            let parameters = model.named_parameters(Depth::All).into_iter();
            results.extend(
                parameters.map(|(name, own)| result(format!("{family} {name}"), &own.grad().unwrap())),
            );
            Ok(results)
        });
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
    Ok(())
}

/// A GPU multiplies the blocks' values in floats, so it agrees with the dequantized file.
#[test]
#[ignore = "needs CUDA"]
fn every_type_of_block_has_its_values() -> Result<()> {
    let [expected, got] = [(&*CPU, "values"), (&*CUDA, "blocks")].map(|(device, file)| -> Result<_> {
        let opened = LanguageModel::open(format!("{FIXTURES}/gguf/{file}.gguf"), device)?;
        let mut model = opened.model().clone();
        let place = Place { device: device.clone(), arithmetic: DType::F32, dtype: DType::F32 };
        let mut results = decode(&mut model, &place, 7, "blocks")?;
        let fused = model.get_parameter("blocks.2.attention.qkv.weight")?;
        assert!(fused.is_packed());
        results.push(result("weights", &fused.to_tensor()?));
        Ok(results)
    });
    assert_eq!(differences(&got?, &expected?, tolerance(DType::F32)), [""; 0]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn gemma_never_computes_in_f16() -> Result<()> {
    let mut options = mila::OpenOptions::default();
    options.weights = Some(DType::F16.into());
    for (family, dtype) in [("llama", DType::F16), ("gemma3_text", DType::F32)] {
        let mut model = LanguageModel::open_with(format!("{FIXTURES}/hf/{family}"), &options, &CUDA)?;
        assert_eq!(model.notes().len(), usize::from(dtype == DType::F32));
        assert_eq!(
            model.model_mut().build(Build::evaluation([1, 4]))?.dtype,
            CUDA.backend().arithmetic(dtype)
        );
    }
    Ok(())
}
