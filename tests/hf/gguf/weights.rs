//! Each `--weights`, and which tensors it applies to.

use mila::OpenOptions;

use super::*;

/// Rows of 32 values everywhere but in the experts' second matrix.
fn wide() -> Result<LanguageModel> {
    let block = json!({ "attention": { "heads": 4, "bias": true }, "mlp": { "type": "moe", "experts": 3, "hidden": 40 } });
    ours(true, &json!({ "width": 32, "head": { "tied": false }, "block": block }))
}

/// A model whose tensor `blk.0.attn_output.weight` starts with `row`.
fn starting_with(row: impl Fn(f64) -> f64) -> Result<LanguageModel> {
    let model = wide()?;
    let values = Tensor::from_fn([32, 32], DType::F32, &device(), |at| row((at % 32) as f64))?;
    model.model().get_parameter("blocks.0.attention.out.weight")?.bind(values)?;
    Ok(model)
}

#[test]
fn blocks_are_those_of_the_gguf_package() -> Result<()> {
    // What `gguf.quants.quantize` of version 0.17.1 gives as Q8_0 and as Q4_0.
    type Case = (fn(f64) -> f64, [&'static str; 2]);
    let table: [Case; 6] = [
        (
            |i| (i * 37.0 % 64.0 - 30.0) / 16.0,
            [
                "28248d1bb341da68009826bf4de5730ca432ca59f17f17af3ed664fc9423bb49e170",
                "20b4bf269d047ad148bf268cf36ac137ae15",
            ],
        ),
        (
            |i| (30.0 - i * 37.0 % 64.0) / 16.0,
            [
                "282473e54dbf26980068da41b31b8df45cce36a70f81e951c22a9c046cdd45b71f90",
                "2034bf269d047ad148bf268cf36ac137ae15",
            ],
        ),
        (
            |_| 0.0,
            [
                "00000000000000000000000000000000000000000000000000000000000000000000",
                "008088888888888888888888888888888888",
            ],
        ),
        // Halfway between steps.
        (
            |i| if i == 0.0 { 127.0 } else { i - 15.5 },
            [
                "003c7ff1f2f3f4f5f6f7f8f9fafbfcfdfeff0102030405060708090a0b0c0d0e0f10",
                "f0cb80898989898989897878787878787878",
            ],
        ),
        // Two extremes.
        (
            |i| if i % 17.0 == 3.0 { 2.0 * (i - 10.0).signum() } else { (i - 16.0) / 64.0 },
            [
                "0824f0f1f281f4f5f6f7f8f9fafbfcfdfeff000102037f05060708090a0b0c0d0e0f",
                "003487878780f78787879898989898989898",
            ],
        ),
        // A subnormal scale.
        (
            |i| (i * i * 5.0 % 97.0 - 40.0) / 65536.0,
            [
                "69009eabcf0c62e3691be5c8c3d60247b72ccd73442e314c7fde42d2672700f1fb1d",
                "8086be1d4b57523a01a64abc2c6b88948d65",
            ],
        ),
    ];
    for (row, blocks) in table {
        let model = starting_with(row)?;
        for (format, want) in [Format::INT8, Format::INT4].into_iter().zip(blocks) {
            let bytes = &export(&model, Some(format))?.0.tensors["blk.0.attn_output.weight"].bytes;
            assert_eq!(String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))), want.repeat(32));
        }
    }
    Ok(())
}

#[test]
fn each_format_goes_to_the_tensors_that_can_take_it() -> Result<()> {
    let model = wide()?;
    let exact = export(&model, None)?.0;
    // The file's type, and that of the blocks' matrices, of the token embedding and the head, and of uneven rows.
    let table = [
        (DType::F32.into(), 0, ["F32", "F32", "F32"]),
        (DType::F16.into(), 1, ["F16", "F16", "F16"]),
        (DType::BF16.into(), 32, ["BF16", "BF16", "BF16"]),
        (Format::INT8, 7, ["Q8_0", "Q8_0", "F16"]),
        (Format::INT4, 2, ["Q4_0", "Q8_0", "F16"]),
    ];
    for (format, file_type, [matrix, table, uneven]) in table {
        let (file, exported) = export(&model, Some(format))?;
        assert_eq!(file.metadata["general.file_type"], file_type);
        let notes = exported.notes.join("\n");
        assert_eq!(
            notes.contains("`blk.0.ffn_down_exps.weight`, whose rows have 40"),
            matrix != uneven,
            "{notes}"
        );
        for (name, stored) in &file.tensors {
            let kind = match &**name {
                _ if stored.sizes.len() == 1 || name.contains("gate_inp") => "F32",
                "token_embd.weight" | "output.weight" => table,
                _ if name.contains("down") => uneven,
                _ => matrix,
            };
            assert_eq!(stored.kind, kind, "{name}");
            // The most that rounding can cost, as a share of a block's largest value.
            let shares = [("F16", 2048.0), ("BF16", 256.0), ("Q8_0", 225.0), ("Q4_0", 7.9)];
            let share = shares.iter().find(|row| row.0 == kind).map_or(0.0, |row| 1.0 / row.1);
            for (got, want) in stored.values().chunks(32).zip(exact.tensors[name].values().chunks(32)) {
                let bound = share * want.iter().fold(0f32, |most, value| most.max(value.abs()));
                assert!(
                    got.iter().zip(want).all(|(got, want)| (got - want).abs() <= bound),
                    "{name}, {format}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn the_default_rounds_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    wide()?.save(&folder)?;
    for (format, file_type, kind) in
        [(DType::BF16.into(), 32, "BF16"), (DType::F64.into(), 0, "F32"), (Format::INT4, 0, "F32")]
    {
        let mut options = OpenOptions::default();
        options.weights = Some(format);
        options.residency = mila::nn::Residency::OnDisk;
        let model = LanguageModel::open_with(&folder, &options, &device())?;
        let (file, exported) = export(&model, None)?;
        assert_eq!(file.metadata["general.file_type"], file_type);
        assert_eq!(file.tensors["blk.1.attn_q.weight"].kind, kind);
        assert!(!exported.notes.join("\n").contains("round them again"));
        let asked = export(&model, Some(Format::INT4))?.1;
        assert_eq!(asked.notes.join("\n").contains("round them again"), format == Format::INT4);
    }
    Ok(())
}

#[test]
fn a_value_that_would_not_be_finite_is_refused() -> Result<()> {
    for (value, format, message) in [
        (1e5, DType::F16.into(), "too large for F16"),
        (-1e6, Format::INT4, "too large for Q4_0"),
        (f64::NAN, Format::INT8, "holds NaN"),
        (f64::INFINITY, DType::F32.into(), "holds inf"),
    ] {
        let model = starting_with(|i| if i == 5.0 { value } else { 0.0 })?;
        assert_refused(export(&model, Some(format)), &["`blocks.0.attention.out.weight`", message]);
    }
    Ok(())
}
