//! `to` moves all of a tree or none of it.

use crate::*;

#[test]
fn every_parameter_moves_and_integers_keep_their_type() -> Result<()> {
    let other = CpuOptions::default().threads(1).open()?;
    let table: [(CastTarget, _, _); 3] = [
        ((&other).into(), &other, DType::F32),
        (DType::F16.into(), &device(), DType::F16),
        ((&other, DType::F16).into(), &other, DType::F16),
    ];
    for (target, device, dtype) in table {
        let custom = Custom::new(1);
        custom.release_parameter("gain")?;
        custom.inner.pack_weights()?;
        let before = contents(&custom);
        custom.to(target)?;
        for ((name, spec, values), (_, _, old)) in contents(&custom).into_iter().zip(before) {
            assert_eq!(
                (&spec.device, spec.dtype),
                (device, if name == "steps" { DType::I32 } else { dtype })
            );
            let round =
                |value: f64| if dtype == DType::F16 { mila::f16::from_f64(value).into() } else { value };
            assert_eq!(values, old.map(|old| old.into_iter().map(round).collect()), "{name}");
        }
    }
    Ok(())
}

#[test]
fn a_refusal_names_the_leaf_and_leaves_the_tree_as_it_was() -> Result<()> {
    let leaves = [None, None, Some(DType::BF16)].map(|refuses| Custom { refuses, ..Custom::new(1) });
    let mut root = ModuleDict::new();
    root.insert("layers", leaves.into_iter().collect::<ModuleList<_>>())?;
    let before = contents(&root);
    let other = CpuOptions::default().threads(1).open()?;
    assert_refused(root.to((&other, DType::BF16)), &["`layers.2`", "its table needs every bit"]);
    assert_refused(root.to((&other, DType::I32)), &["`layers.0.gain`", "i32"]);
    assert_eq!(contents(&root), before);
    root.to(DType::F16)
}

struct Lossy;

impl Packed for Lossy {
    fn unpack(&self) -> Result<Tensor> {
        anyhow::bail!("it can't be unpacked")
    }

    fn bytes(&self) -> usize {
        0
    }
}

#[test]
fn a_failure_at_the_last_parameter_leaves_the_earlier_ones() -> Result<()> {
    let custom = Custom::new(1);
    custom.offset.set_packing(|_| Ok(Lossy));
    custom.pack_weights()?;
    assert_refused(custom.to(DType::BF16), &["`offset`", "can't be unpacked"]);
    assert_eq!(contents(&custom.inner), contents(&Custom::new(1).inner));
    Ok(())
}

#[test]
fn on_the_cpu_sixteen_bits_are_storage_and_the_arithmetic_is_f32() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let mut model = randomised(model(), 1);
        let bytes = model.resident_bytes();
        model.to(dtype)?;
        assert_eq!(
            (model.resident_bytes(), model.build(Build::evaluation([1, 6]))?.dtype),
            (bytes / 2, DType::F32)
        );
        assert_refused(model.build([1, 6]), &["`embedding.wte`", "to(DType::F32)"]);
        let narrow = logits(&mut model)?;
        model.to(DType::F32)?;
        assert_eq!(narrow, logits(&mut model)?);
    }
    Ok(())
}

#[test]
fn a_build_from_before_a_cast_is_refused_and_a_new_one_trains() -> Result<()> {
    let mut layer = randomised(linear(3, 5), 1);
    let input = filled([2, 3], 1.0);
    let mut output = layer.build([2, 3])?.new_output()?;
    layer.backward(&input, &filled([2, 5], 1.0), Gradient::Overwrite(&mut input.clone()))?;
    layer.to(DType::F64)?;
    assert_refused(layer.forward(&input, &mut output), &["f64"]);
    assert_eq!(layer.build([2, 3])?.dtype, DType::F64);
    let grad = layer.get_parameter("bias")?.grad().unwrap();
    assert_eq!((grad.dtype(), grad.to_vec::<f64>()?), (DType::F64, vec![2.0; 5]));
    Ok(())
}
