//! Our parameters as GGUF's tensors, each in an encoding that suits it.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use mila_core::quantize::Layout;
use mila_core::{DType, Element, with_element};
use mila_nn::{Source, StateDict};

use super::container::{self, Entry};
use super::encoding::{BLOCK, Encoding, PLAIN_BLOCKS};
use crate::formats::gguf::names::{EMBEDDING, HEAD};
use crate::formats::mapping::Mapping;
use crate::formats::mapping::pieces::LastRead;

/// The endings of matrices that stay F32, as all vectors do. llama.cpp adds learned positions and convolves with the
/// weights as they are stored, and a rounded router picks other experts.
const EXACT: [&str; 3] = [".wpe", ".conv.weight", ".router.weight"];

/// The codes of `bits` bits that a file holds as they are for the matrix `name`, unless that stays in floats.
pub(crate) fn block_layout(name: &str, bits: u32, cols: usize) -> Option<Layout> {
    let layout = Layout { bits, cols, blocks: Some(PLAIN_BLOCKS) };
    (cols.is_multiple_of(BLOCK) && !EXACT.iter().any(|end| name.ends_with(end))).then_some(layout)
}

/// One tensor of the file, unread.
#[derive(Clone)]
pub(super) struct Planned {
    pub entry: Entry,
    /// The parameter that it is a part of.
    ours: String,
    source: Arc<dyn Source>,
}

/// Chooses each parameter's tensors and their encoding. `wanted` is that of the matrices; without it, none is rounded.
pub(super) fn plan(
    weights: &StateDict,
    mappings: &[Mapping],
    wanted: Option<Encoding>,
    notes: &mut Vec<String>,
) -> Result<Vec<Planned>> {
    let mut planned = Vec::new();
    let mut uneven = Vec::new();
    let mut rounded_twice = false;
    let last = LastRead::default();
    for mapping in mappings {
        let ours = &mapping.ours;
        let whole = weights.source(ours).with_context(|| format!("`{ours}` is missing"))?;
        for (name, source) in mapping.split(whole.clone(), DType::F32, &last)? {
            let shape = source.shape();
            let mut encoding = match wanted.unwrap_or(Encoding::like(&*source)) {
                _ if shape.len() == 1 || EXACT.iter().any(|end| ours.ends_with(end)) => Encoding::F32,
                // As in mila's own int4, the token embedding and the head keep 8 bits.
                Encoding::Q4_0 if [EMBEDDING, HEAD].contains(&&*name) && !Encoding::Q4_0.holds(&*source) => {
                    Encoding::Q8_0
                }
                _ if wanted.is_none() && whole.code_layout().is_some() && source.code_layout().is_none() => {
                    Encoding::F32
                }
                encoding => encoding,
            };
            if encoding.has_blocks() && !shape.width().is_multiple_of(BLOCK) {
                encoding = Encoding::F16;
                uneven.push((name.clone(), shape.width()));
            }
            rounded_twice |=
                encoding.has_blocks() && whole.code_layout().is_some() && !encoding.holds(&*source);
            planned.push(Planned { entry: Entry { name, shape, encoding }, ours: ours.clone(), source });
        }
    }
    if let Some((name, width)) = uneven.first() {
        notes.push(format!(
            "a quantized row is whole blocks of {BLOCK} values, so F16 holds {} of the tensors, such as `{name}`, \
             whose rows have {width}",
            uneven.len()
        ));
    }
    if rounded_twice {
        notes.push(
            "the weights are integers already, and GGUF's blocks round them again; `--weights f32` keeps them as \
             they are"
                .into(),
        );
    }
    Ok(planned)
}

/// The encoding that holds the most values.
pub(super) fn commonest(planned: &[Planned]) -> Encoding {
    let entries = || planned.iter().map(|tensor| &tensor.entry);
    let values = |encoding: &Encoding| -> usize {
        entries().filter(|entry| entry.encoding == *encoding).map(|entry| entry.shape.elements()).sum()
    };
    entries().map(|entry| entry.encoding).max_by_key(values).unwrap_or(Encoding::F32)
}

impl Planned {
    /// A vector that is no parameter of ours.
    pub fn vector(name: &str, source: Arc<dyn Source>) -> Self {
        let entry = Entry { name: name.into(), shape: source.shape(), encoding: Encoding::F32 };
        Self { entry, ours: name.into(), source }
    }

    /// Writes the tensor's data.
    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        let Entry { shape, encoding, .. } = self.entry;
        let unread = || format!("can't read `{}`", self.ours);
        if encoding.holds(&*self.source) {
            let codes = self.source.read_codes().with_context(unread)?;
            let mut bytes = Vec::new();
            for row in 0..shape.rows() {
                bytes.clear();
                encoding.append_codes(&codes, row, &mut bytes);
                out.write_all(&bytes)?;
            }
        } else {
            let tensor = self.source.read().with_context(unread)?;
            tensor.expect_shape(&self.ours, shape)?;
            with_element!(tensor.dtype(), T => tensor.read_with(|values: &[T]| self.write_rows(values, out)))?;
        }
        Ok(container::pad(out, self.entry.bytes())?)
    }

    fn write_rows<T: Element>(&self, values: &[T], out: &mut dyn Write) -> Result<()> {
        let mut floats = Vec::new();
        let mut bytes = Vec::new();
        for row in values.chunks_exact(self.entry.shape.width()) {
            floats.clear();
            bytes.clear();
            floats.extend(row.iter().map(|value| value.into_f64() as f32));
            self.entry.encoding.append(&floats, &mut bytes).with_context(|| format!("`{}`", self.ours))?;
            out.write_all(&bytes)?;
        }
        Ok(())
    }
}
