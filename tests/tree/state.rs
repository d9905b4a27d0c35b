//! State dicts, and loading all or nothing.

use std::sync::Arc;

use crate::*;

#[test]
fn state_round_trips_exactly_through_memory_and_files() -> Result<()> {
    for dtype in [DType::F64, DType::F32, DType::BF16, DType::F16] {
        let source = Custom::new(1);
        let cast = |module: Custom| module.to(dtype).map(|()| module);
        source.steps.bind(Tensor::from_slice(&[i32::MAX], [1], &device())?)?;
        let source = cast(source)?;
        let saved = ["gain", "steps", "inner.weight", "inner.bias", "offset"];
        assert_eq!(source.state_dict()?.names().collect::<Vec<_>>(), saved);
        for dict in [source.state_dict()?, on_disk(&source)?.0] {
            let target = cast(Custom::new(2))?;
            let mut want = contents(&source);
            // The table is not persistent, so it stays the target's own.
            want[5] = contents(&target).remove(5);
            target.load_state_dict(&dict, &LoadOptions::strict())?;
            assert_eq!(contents(&target), want);
        }
    }
    Ok(())
}

#[test]
fn a_state_dict_is_a_snapshot() -> Result<()> {
    let mut source = randomised(model(), 1);
    let mut copy = model();
    let dict = source.state_dict()?;
    let before = contents(&source);
    copy.load_state_dict(&dict, &LoadOptions::strict())?;
    train_a_step(&mut source)?;
    assert_ne!(contents(&source), before);
    assert_eq!(contents(&copy), before);
    train_a_step(&mut copy)?;
    source.load_state_dict(&dict, &LoadOptions::strict())?;
    assert_eq!(contents(&source), before);
    Ok(())
}

#[test]
fn every_fault_is_reported_at_once_and_nothing_changes() -> Result<()> {
    let target = Custom::new(1);
    let mut dict = Custom::new(2).state_dict()?;
    dict.remove("gain");
    dict.remove("inner.bias");
    dict.insert("table", filled([2, 3], 1.0));
    dict.insert("extra", filled([1], 1.0));
    dict.insert("steps", filled([1], 1.0));
    dict.insert("inner.weight", filled([3, 5], 1.0));
    let misshapen = "misshapen: steps is f32, not i32; inner.weight is [3, 5], not [5, 3]";
    assert_refused(
        target.load_state_dict(&dict, &LoadOptions::default()),
        &["missing: gain; inner.bias", "unexpected: table; extra", misshapen],
    );
    let lenient = LoadOptions::strict().allow_missing("*").allow_unexpected("*");
    assert_refused(target.load_state_dict(&dict, &lenient), &[misshapen]);
    assert_eq!(contents(&target), contents(&Custom::new(1)));
    Ok(())
}

#[test]
fn allowances_cover_their_names_alone() -> Result<()> {
    let target = Custom::new(1);
    let mut dict = StateDict::new();
    dict.insert("offset", filled([5], 4.0));
    dict.insert("extra", filled([1], 1.0));
    let options = LoadOptions::strict().allow_missing("inner.*").allow_missing("gain");
    let message = refusal(target.load_state_dict(&dict, &options));
    assert!(message.ends_with("missing: steps\n  unexpected: extra"), "{message}");

    target.load_state_dict(&dict, &options.allow_missing("steps").allow_unexpected("extra"))?;
    let mut want = contents(&Custom::new(1));
    want[3].2 = Some(vec![4.0; 5]);
    assert_eq!(contents(&target), want);
    Ok(())
}

struct Unreadable;

impl Source for Unreadable {
    fn shape(&self) -> Shape {
        [5].into()
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn read(&self) -> Result<Tensor> {
        anyhow::bail!("the disk is gone")
    }
}

#[test]
fn a_failure_at_the_last_tensor_changes_nothing() -> Result<()> {
    let target = Custom::new(1);
    let mut dict = Custom::new(2).state_dict()?;
    dict.insert_source("offset", Arc::new(Unreadable));
    assert_refused(target.load_state_dict(&dict, &LoadOptions::strict()), &["`offset`", "the disk is gone"]);
    assert_eq!(contents(&target), contents(&Custom::new(1)));
    Ok(())
}

#[test]
fn a_shared_parameter_loads_under_any_of_its_names() -> Result<()> {
    let mut dict = randomised(model(), 1).state_dict()?;
    let table = dict.get("embedding.wte")?;
    dict.insert("head.weight", filled(table.shape(), 1.0));
    assert_refused(
        model().load_state_dict(&dict, &LoadOptions::strict()),
        &["`embedding.wte` and `head.weight`", "differ"],
    );
    dict.insert("head.weight", table);
    for _ in 0..2 {
        let target = model();
        target.load_state_dict(&dict, &LoadOptions::strict())?;
        assert_eq!(contents(&target), contents(&randomised(model(), 1)));
        dict.remove("embedding.wte");
    }
    Ok(())
}

#[test]
fn each_parameter_keeps_its_own_device_and_dtype() -> Result<()> {
    let source = Custom::new(1);
    let other = CpuOptions::default().threads(1).open()?;
    for dict in [source.state_dict()?, on_disk(&source)?.0] {
        let target = Custom::declare();
        target.inner.to((&other, DType::BF16))?;
        target.load_state_dict(&dict, &LoadOptions::strict())?;
        let weight = target.get_parameter("inner.weight")?.dense()?;
        let offset = target.offset.dense()?;
        assert_eq!(
            [(weight.device(), weight.dtype()), (offset.device(), offset.dtype())],
            [(&other, DType::BF16), (&device(), DType::F32)]
        );
        let rounded = dict.get("inner.weight")?.to_vec()?.into_iter().map(mila::bf16::from_f32);
        assert_eq!(weight.to_vec::<mila::bf16>()?, rounded.collect::<Vec<_>>());
    }
    Ok(())
}

#[test]
fn weights_are_set_from_slices() -> Result<()> {
    let mut layers = Sequential::new()
        .then(Tanh::new(&device()))
        .then(linear(2, 3))
        .then(Identity::new(&device()))
        .then(linear(3, 1));
    let first: &[&[f32]] = &[&[1., 2., 3., 4., 5., 6.], &[7., 8., 9.]];
    let second: &[&[f32]] = &[&[1., 10., 100.], &[0.5]];
    assert_refused(layers.load_weight_list(&[first]), &["2 layers have parameters (1, 3)", "has 1"]);
    assert_refused(layers.load_weight_list(&[first, second, second]), &["has 3"]);
    assert_refused(layers.load_weight_list(&[first, &second[..1]]), &["`3` has 2 parameters"]);
    assert_refused(layers.load_weight_list(&[first, first]), &["`3.weight`", "6 values"]);
    assert_refused(layers.layers()[1].set_weights(&first[..1]), &["2 slices (weight, bias)"]);
    assert_eq!(layers.resident_bytes(), 0);

    layers.load_weight_list(&[first, second])?;
    let mut output = layers.build([1, 2])?.new_output()?;
    // The tanh of this is [1, 0].
    let input = Tensor::from_slice(&[50f32, 0.0], [1, 2], &device())?;
    layers.forward(&input, &mut output)?;
    assert_eq!(output.to_vec::<f32>()?, [8.0 + 110.0 + 1400.0 + 0.5]);
    layers.layers()[3].set_weights(&[&[0f32, 1., 0.], &[-1.]])?;
    layers.forward(&input, &mut output)?;
    assert_eq!(output.to_vec::<f32>()?, [10.0]);
    Ok(())
}
