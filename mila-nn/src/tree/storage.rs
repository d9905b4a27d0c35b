//! A parameter whose quantization profile stores it in a format other than its own dtype.
//!
//! While it has a gradient, this is quantization-aware training (QAT): its value is the master weight, layers see a
//! rounded copy, and that copy's gradient goes to the master, as in a straight-through estimator. Without a gradient, a
//! matrix of integers replaces the dense value.
//!
//! A matrix that comes in blocks stays in them, with its exact values, unless it is trained or a profile asks for
//! fewer bits.

use std::sync::Arc;

use anyhow::Result;
use mila_core::quantize::{Codes, Format, Integers, Layout};
use mila_core::{DType, Device, Shape, Tensor, Weights};

use super::source::{Held, Origin};
use super::value::{Rounded, Usage, Value};
use super::{Formats, ParameterSpec, Source};

/// A value as its storage format holds it.
struct Quantized {
    from: Arc<dyn Source>,
    integers: Integers,
    device: Device,
}

impl Source for Quantized {
    fn shape(&self) -> Shape {
        self.from.shape()
    }

    fn dtype(&self) -> DType {
        self.from.dtype()
    }

    fn read(&self) -> Result<Tensor> {
        self.read_codes()?.to_tensor(&self.device)
    }

    fn code_layout(&self) -> Option<Layout> {
        Layout::new(self.integers.bits(), self.shape().width()).ok()
    }

    fn read_codes(&self) -> Result<Codes> {
        self.device.backend().quantize(&self.from.read()?, self.integers)
    }
}

impl Value {
    /// The format that the profile holds it in, unless that is its own dtype.
    pub fn storage(&self) -> Option<Format> {
        let Formats { weight_storage, bias_storage, .. } = self.formats;
        (if self.usage == Usage::Bias { bias_storage } else { weight_storage })
            .filter(|&format| format != self.spec.dtype.into())
            // Blocks take less room than any floats.
            .filter(|format| format.integers().is_some() || self.came_in().is_none())
    }

    /// The layout of the blocks that the value came in, if it has not changed since.
    fn came_in(&self) -> Option<Layout> {
        let resident = || self.resident.as_ref()?.code_layout();
        let layout = self.source.as_ref().map_or_else(resident, |source| source.code_layout());
        layout.filter(|layout| layout.blocks.is_some())
    }

    /// The integers that inference holds it as, with no dense copy.
    pub fn integers(&self) -> Option<Integers> {
        self.storage().filter(|_| self.usage != Usage::Bias).and_then(Format::integers)
    }

    /// Whether it holds codes of this layout as they are. Quantizing them again would move them again.
    pub fn keeps(&self, layout: Layout) -> bool {
        let wanted = self.integers().map(Integers::bits);
        if layout.blocks.is_none() {
            return wanted == Some(layout.bits);
        }
        matches!(self.usage, Usage::Weight | Usage::Table) && wanted.is_none_or(|bits| bits >= layout.bits)
    }

    /// The layout of the blocks that the value came in, if it keeps them.
    pub fn blocks(&self) -> Option<Layout> {
        self.came_in().filter(|&layout| self.keeps(layout))
    }

    /// The memory that the value takes in its storage format, if it comes as codes of this `layout` or as floats.
    pub fn stored_bytes(&self, layout: Option<Layout>) -> usize {
        let shape = self.spec.shape;
        match (layout.filter(|&layout| self.keeps(layout)), self.storage()) {
            (Some(layout), _) => layout.bytes(shape.rows()),
            (None, Some(Format::Integer(integers))) => {
                Layout { bits: integers.bits(), cols: shape.width(), blocks: None }.bytes(shape.rows())
            }
            (None, Some(Format::Float(dtype))) => ParameterSpec { dtype, ..self.spec.clone() }.bytes(),
            _ => self.spec.bytes(),
        }
    }

    pub fn set_formats(&mut self, formats: Formats) -> Result<()> {
        let before = self.storage();
        self.formats = formats;
        if self.storage() != before && self.resident.is_some() {
            // A file still has the value as it was before any rounding.
            if self.source.is_some() {
                self.resident = None;
            } else {
                self.unpack()?;
            }
        }
        self.rounded = None;
        self.pack_tried = false;
        Ok(())
    }

    /// What a file should hold for it.
    pub fn stored(&self) -> Result<Arc<dyn Source>> {
        let from = self.snapshot()?;
        let device = self.spec.device.clone();
        if from.code_layout().is_some_and(|layout| self.keeps(layout)) {
            return Ok(from);
        }
        if let Some(source) = self.source.clone().filter(|_| self.blocks().is_some()) {
            return Ok(source);
        }
        Ok(match self.storage() {
            Some(Format::Integer(integers)) => Arc::new(Quantized { from, integers, device }),
            Some(Format::Float(dtype)) => Arc::new(Held {
                spec: ParameterSpec { dtype, ..self.spec.clone() },
                from: Origin::Source(from),
            }),
            _ => from,
        })
    }

    /// Replaces the value with its codes. One that is not resident never becomes so in its dense form.
    pub fn quantize(&mut self) -> Result<()> {
        let held = self.resident.as_ref().and_then(Weights::code_layout);
        if held.is_none_or(|layout| !self.keeps(layout)) {
            let codes = self.stored()?.read_codes()?;
            let device = &self.spec.device;
            self.resident = Some(Weights::Packed(device.backend().hold(&codes, device)?));
        }
        self.rounded = None;
        Ok(())
    }

    /// The dense value, rounded to the storage format. It is rounded again only after a change.
    pub fn rounded(&mut self, format: Format) -> Result<Tensor> {
        if let Some(Rounded { tensor, is_current: true }) = &self.rounded {
            return Ok(tensor.clone());
        }
        let master = self.unpack()?.clone();
        let ParameterSpec { shape, dtype, device } = self.spec.clone();
        let mut tensor = match self.rounded.take() {
            Some(stale) => stale.tensor,
            None => Tensor::zeros(shape, dtype, &device)?,
        };
        device.backend().round(&master, format, &mut tensor)?;
        self.rounded = Some(Rounded { tensor: tensor.clone(), is_current: true });
        Ok(tensor)
    }
}
