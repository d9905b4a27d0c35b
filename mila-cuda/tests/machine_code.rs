//! What the kernels' speed rests on, read from their machine code. It needs NVRTC and nvdisasm but no GPU: see
//! scripts/check-cuda, whose output has the counts.

use std::collections::HashMap;
use std::process::Command;

use mila_core::DType::{self, BF16, F16, F32};
use mila_cuda::compile::{FLASH_HEADS, Unit, Variant};

/// A kernel's instructions, such as `STG.E.128`, and its loops, as ranges of them.
#[derive(Default)]
struct Code {
    instructions: Vec<String>,
    loops: Vec<std::ops::Range<usize>>,
}

fn count(instructions: &[String], start: &str) -> usize {
    instructions.iter().filter(|instruction| instruction.starts_with(start)).count()
}

impl Code {
    fn count(&self, start: &str) -> usize {
        count(&self.instructions, start)
    }

    /// The shortest loop for which `is_wanted` holds.
    fn shortest_loop(&self, is_wanted: impl Fn(&[String]) -> bool) -> &[String] {
        let loops = self.loops.iter().map(|range| &self.instructions[range.clone()]);
        loops.filter(|body| is_wanted(body)).min_by_key(|body| body.len()).expect("there is no such loop")
    }
}

/// The kernels of a unit for sm_90, by name.
fn disassemble(file: &'static str, dtype: DType, variant: Variant) -> HashMap<String, Code> {
    let cubin = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&cubin, Unit { file, dtype, variant }.compile(90, &[]).unwrap()).unwrap();
    let listing = Command::new("nvdisasm").arg("--print-code").arg(cubin.path()).output().unwrap().stdout;
    let read = |section: &str| {
        let mut code = Code::default();
        let mut labels = HashMap::new();
        for line in section.lines() {
            labels.extend(line.strip_suffix(':').map(|label| (label, code.instructions.len())));
            // An instruction is `/*address*/ [@predicate] OPCODE operands ;`.
            let Some((_, text)) = line.split_once("*/") else { continue };
            let Some(opcode) = text.split_whitespace().find(|word| !word.starts_with('@')) else { continue };
            code.instructions.push(opcode.trim_end_matches(';').into());
            let target = text.split(['(', ')']).nth(1).filter(|_| opcode.starts_with("BRA"));
            code.loops.extend(
                target.and_then(|label| labels.get(label)).map(|&start| start..code.instructions.len()),
            );
        }
        (section.split(':').next().unwrap().to_owned(), code)
    };
    String::from_utf8(listing).unwrap().split("\n.text.").skip(1).map(read).collect()
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn packs_are_stored_16_bytes_at_a_time() {
    // These have no tail that goes an element at a time, so they need no other store.
    let table: [(&str, &[&str]); 5] = [
        (
            "epilogue.cu",
            &["apply_epilogue", "activation_backward", "activation_backward_with_sums", "sum_columns"],
        ),
        ("norm.cu", &["norm_forward", "norm_backward"]),
        ("embedding.cu", &["embedding_forward", "sum_pieces", "add_carries", "positions_backward"]),
        ("experts.cu", &["permute_rows", "unpermute_rows"]),
        ("rope.cu", &["rope"]),
    ];
    for dtype in [F32, BF16, F16] {
        for (file, names) in table {
            let kernels = disassemble(file, dtype, Variant::Wide);
            for &name in names {
                let code = &kernels[name];
                let wide = code.count("STG.E.128");
                assert!(wide > 0 && wide == code.count("STG"), "{name} in {dtype}");
            }
        }
    }
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn an_activation_is_chosen_once_for_a_pack() {
    for (name, code) in disassemble("epilogue.cu", BF16, Variant::Wide) {
        // The compiler makes two jump tables of one switch.
        assert!(code.count("BRX") <= 2, "{name} has {} indirect branches", code.count("BRX"));
    }
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn matmuls_run_on_tensor_cores() {
    for (dtype, mma) in [(BF16, "HMMA.16816.F32.BF16"), (F16, "HMMA.16816.F32")] {
        let flash = ["flash_forward.cu", "flash_prefill.cu", "flash_backward.cu"];
        let heads = [FLASH_HEADS[0], FLASH_HEADS[FLASH_HEADS.len() - 1]].map(Variant::Head);
        let staged = flash.into_iter().flat_map(|file| heads.map(|head| (file, head)));
        for (file, variant) in
            staged.chain([("grouped_mma.cu", Variant::Wide), ("few_rows_mma.cu", Variant::Wide)])
        {
            let kernels = disassemble(file, dtype, variant);
            assert!(!kernels.is_empty(), "{file}");
            for (name, code) in kernels {
                assert!(
                    code.instructions.iter().any(|opcode| opcode == mma),
                    "{name} in {dtype}, {variant:?}"
                );
                let is_staged = code.count("LDGSTS.E.BYPASS.128") > 0 && code.count("LDSM") > 0;
                assert_eq!(is_staged, !name.starts_with("few_rows"), "{name} in {dtype}, {variant:?}");
            }
        }
    }
}

/// `most_rows` in few_rows.rs takes its counts from here.
#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn a_quantized_weight_takes_few_instructions() {
    for dtype in [BF16, F16] {
        let kernels = disassemble("few_rows_mma.cu", dtype, Variant::Wide);
        for (name, most) in [("few_rows_floats", 2.0), ("few_rows_int8", 4.5), ("few_rows_int4", 3.0)] {
            let body = kernels[name].shortest_loop(|body| count(body, "HMMA") > 0);
            // A lane gives 8 weights to each mma.
            let each = body.len() as f64 / (8 * count(body, "HMMA")) as f64;
            println!("{name} in {dtype}: {each:.2} instructions for a weight");
            assert!(each <= most, "{name} in {dtype}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn a_logit_takes_few_instructions() {
    let code = &disassemble("cross_entropy.cu", BF16, Variant::Wide)["cross_entropy"];
    let pass = |stores: bool| {
        let body = code
            .shortest_loop(|body| count(body, "MUFU.EX2") >= 8 && (count(body, "STG.E.128") > 0) == stores);
        body.len() as f64 / (8 * count(body, "LDG.E.128")) as f64
    };
    let each = pass(false) + pass(true);
    println!("cross_entropy in bf16: {each:.1} instructions for a logit");
    assert!(each <= 13.0);
}
