//! Our parameters as GGUF's tensors. Each tensor is some of the rows of one parameter.

use std::io::Write;
use std::ops::Range;

use anyhow::{Context, Result};
use mila_core::{Element, Shape, with_element};
use mila_nn::{Source, StateDict};

use super::architecture::{Architecture, ROPE_DIVISORS};
use super::container::{self, Entry};
use super::encoding::{BLOCK, Encoding};
use crate::formats::families::shared::gguf::{Precision, RopePairs, Split, TensorTable};

/// The tensors that are no parameters of ours.
const COMPUTED: TensorTable = &[(ROPE_DIVISORS, &["rope_freqs"], Split::Whole, Precision::Exact)];

/// One of our parameters, unread.
pub(super) struct Parameter<'a> {
    name: &'a str,
    source: &'a dyn Source,
    /// The values in a row. A vector counts as a column, so that a bias is split as its matrix is.
    width: usize,
    /// The tensors that it becomes, and the rows of each.
    parts: Vec<(Entry, Vec<usize>)>,
}

/// Chooses each parameter's tensors and their encoding. `wanted` is that of the matrices; without it, none is rounded.
pub(super) fn plan<'a>(
    weights: &'a StateDict,
    architecture: &Architecture,
    wanted: Option<Encoding>,
    notes: &mut Vec<String>,
) -> Result<Vec<Parameter<'a>>> {
    let mut parameters = Vec::new();
    let mut uneven = Vec::new();
    let mut rounded_twice = false;
    for (name, source) in weights.iter() {
        let (names, split, precision) =
            look_up(name, architecture).with_context(|| format!("GGUF has no place for `{name}`"))?;
        let shape = source.shape();
        let source = &**source;
        let mut encoding = match (precision, wanted.unwrap_or(Encoding::like(source))) {
            _ if shape.len() == 1 => Encoding::F32,
            (Precision::Exact, _) => Encoding::F32,
            (Precision::EightBits, Encoding::Q4_0) => Encoding::Q8_0,
            (_, encoding) => encoding,
        };
        if encoding.has_blocks() && !shape.width().is_multiple_of(BLOCK) {
            encoding = Encoding::F16;
            uneven.extend(names.iter().map(|name| (name.clone(), shape.width())));
        }
        rounded_twice |= encoding.has_blocks() && source.code_layout().is_some();
        let parts = names.into_iter().zip(split_rows(shape, split, architecture)?);
        let parts = parts.map(|(name, (shape, rows))| (Entry { name, shape, encoding }, rows)).collect();
        let width = if shape.len() == 1 { 1 } else { shape.width() };
        parameters.push(Parameter { name, source, width, parts });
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
    Ok(parameters)
}

/// The encoding that holds the most values.
pub(super) fn commonest(parameters: &[Parameter]) -> Encoding {
    let entries = || parameters.iter().flat_map(Parameter::entries);
    let values = |encoding: &Encoding| -> usize {
        entries().filter(|entry| entry.encoding == *encoding).map(|entry| entry.shape.elements()).sum()
    };
    entries().map(|entry| entry.encoding).max_by_key(values).unwrap_or(Encoding::F32)
}

/// GGUF's names for the parts of the parameter `ours`, and how they are made.
fn look_up(ours: &str, architecture: &Architecture) -> Option<(Vec<String>, Split, Precision)> {
    let (block, within) = match ours.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')) {
        Some((layer, within)) => (format!("blk.{layer}."), within),
        None => (String::new(), ours),
    };
    let (module, leaf) = match within.strip_suffix(".bias") {
        Some(module) => (module, "bias"),
        None => (within.strip_suffix(".weight").unwrap_or(within), "weight"),
    };
    let mut rows = architecture.gguf.tensors.iter().copied().flatten().chain(COMPUTED);
    let &(_, names, split, precision) = rows.find(|row| row.0 == module)?;
    Some((names.iter().map(|name| format!("{block}{name}.{leaf}")).collect(), split, precision))
}

/// The shape and the rows of each part of a parameter.
fn split_rows(shape: Shape, split: Split, architecture: &Architecture) -> Result<Vec<(Shape, Vec<usize>)>> {
    let (experts, axis) = if shape.len() == 3 { (shape[0], 1) } else { (1, 0) };
    let height = shape[axis];
    let size = architecture.head_size;
    // To pair neighbours, row 2i of a head is our row i, and row 2i + 1 is its partner in the second half.
    let paired = |rows: Range<usize>| match architecture.gguf.rope_pairs {
        RopePairs::Neighbours => {
            rows.map(|row| row / size * size + row % size / 2 + row % 2 * (size / 2)).collect()
        }
        RopePairs::Halves => rows.collect(),
    };
    let parts: Vec<Vec<usize>> = match split {
        Split::Whole => vec![(0..height).collect()],
        Split::GateUp => vec![(0..height / 2).collect(), (height / 2..height).collect()],
        Split::Qkv => {
            let keys = architecture.heads * size;
            let values = keys + architecture.kv_heads * size;
            vec![paired(0..keys), paired(keys..values), (values..height).collect()]
        }
    };
    let stacked = |rows: Vec<usize>| {
        let mut sizes = shape.to_vec();
        sizes[axis] = rows.len();
        let rows = (0..experts).flat_map(|expert| rows.iter().map(move |row| expert * height + row));
        Ok((Shape::try_from(&sizes[..])?, rows.collect()))
    };
    parts.into_iter().map(stacked).collect()
}

impl Parameter<'_> {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.parts.iter().map(|part| &part.0)
    }

    /// Reads the parameter once, and writes the data of each of its tensors.
    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        let tensor = self.source.read().with_context(|| format!("can't read `{}`", self.name))?;
        tensor.expect_shape(self.name, self.source.shape())?;
        with_element!(tensor.dtype(), T => tensor.read_with(|values: &[T]| self.write_rows(values, out)))
    }

    fn write_rows<T: Element>(&self, values: &[T], out: &mut dyn Write) -> Result<()> {
        let mut floats = Vec::new();
        let mut bytes = Vec::new();
        for (entry, rows) in &self.parts {
            for row in rows {
                floats.clear();
                bytes.clear();
                floats.extend(
                    values[row * self.width..][..self.width].iter().map(|value| value.into_f64() as f32),
                );
                entry.encoding.append(&floats, &mut bytes).with_context(|| format!("`{}`", self.name))?;
                out.write_all(&bytes)?;
            }
            container::pad(out, entry.bytes())?;
        }
        Ok(())
    }
}
