//! Quantized weights in a safetensors file.
//!
//! `NAME` holds the codes as U8, beside `NAME.multipliers` as I8 and `NAME.scales` as F32. The file's metadata
//! has, under `mila.quantized.NAME`, what those can't say: the bits, and the shape and dtype that they stand for,
//! and any blocks. With blocks there are no multipliers, and `NAME.scales` has the floats of each row's blocks.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use mila_core::quantize::{Blocks, Codes, Layout};
use mila_core::{DType, Shape, Tensor};
use mila_nn::Source;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::stored_tensor::Stored;

const SUFFIXES: [&str; 3] = ["", ".multipliers", ".scales"];
const PREFIX: &str = "mila.quantized.";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    bits: u32,
    shape: Vec<usize>,
    dtype: DType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blocks: Option<Blocks>,
}

/// The name, dtype and shape of one of the three tensors, as the header lists them.
pub(super) type HeaderEntry = (String, Dtype, Vec<usize>);

fn header_entries(name: &str, shape: Shape, layout: Layout) -> [HeaderEntry; 3] {
    let rows = shape.rows();
    let [codes, multipliers, scales] = SUFFIXES.map(|suffix| format!("{name}{suffix}"));
    [
        (codes, Dtype::U8, vec![rows, layout.row_bytes()]),
        (multipliers, Dtype::I8, vec![rows, layout.multipliers()]),
        (scales, Dtype::F32, if layout.blocks.is_some() { vec![rows, layout.floats()] } else { vec![rows] }),
    ]
}

/// The tensors that stand for `source`, in the order of [`contents`], and their entry in the metadata.
pub(super) fn describe(
    name: &str,
    source: &dyn Source,
    layout: Layout,
) -> Result<([HeaderEntry; 3], (String, String))> {
    let shape = source.shape();
    let Layout { bits, blocks, .. } = layout;
    let description = Description { bits, shape: shape.to_vec(), dtype: source.dtype(), blocks };
    Ok((
        header_entries(name, shape, layout),
        (format!("{PREFIX}{name}"), serde_json::to_string(&description)?),
    ))
}

pub(super) fn contents(codes: &Codes) -> [&[u8]; 3] {
    [&codes.codes, cast_slice(&codes.multipliers), cast_slice(&codes.scales)]
}

struct StoredCodes {
    /// The codes, the multipliers and the scales.
    parts: Vec<Stored>,
    shape: Shape,
    dtype: DType,
    layout: Layout,
}

impl Source for StoredCodes {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn read(&self) -> Result<Tensor> {
        self.read_codes()?.to_tensor(self.parts[0].device())
    }

    fn is_on_disk(&self) -> bool {
        true
    }

    fn code_layout(&self) -> Option<Layout> {
        Some(self.layout)
    }

    fn read_codes(&self) -> Result<Codes> {
        let mut codes = Codes::with_layout(self.shape, self.dtype, self.layout)?;
        let targets =
            [&mut codes.codes[..], cast_slice_mut(&mut codes.multipliers), cast_slice_mut(&mut codes.scales)];
        for (part, target) in self.parts.iter().zip(targets) {
            part.read_into(target)?;
        }
        codes.check().context("the file is damaged")?;
        Ok(codes)
    }
}

/// If the metadata says that `name` is quantized, takes its three tensors out of `tensors`, as one source.
pub(super) fn join(
    name: &str,
    metadata: &HashMap<String, String>,
    tensors: &mut HashMap<String, Stored>,
) -> Result<Option<Arc<dyn Source>>> {
    let Some(description) = metadata.get(&format!("{PREFIX}{name}")) else { return Ok(None) };
    let Description { bits, shape, dtype, blocks } =
        serde_json::from_str(description).context("its description is damaged, or is from a later mila")?;
    let shape = Shape::try_from(&shape[..])?;
    ensure!(
        dtype.is_float() && (1..usize::MAX / 8).contains(&shape.elements()),
        "{dtype} {shape} can't be quantized"
    );
    let layout = Layout::new(bits, shape.width())?;
    let layout = blocks.map_or(Ok(layout), |blocks| layout.in_blocks(blocks))?;
    let mut parts = Vec::new();
    for (name, dtype, shape) in header_entries(name, shape, layout) {
        let part = tensors.remove(&name).filter(|part| part.is(dtype, &shape));
        parts.push(part.with_context(|| format!("it needs `{name}` of {dtype} {shape:?}"))?);
    }
    Ok(Some(Arc::new(StoredCodes { parts, shape, dtype, layout })))
}
