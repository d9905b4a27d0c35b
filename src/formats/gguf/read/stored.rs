//! One tensor of a GGUF file, which is read when it is asked for.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use mila_core::quantize::{Codes, Layout};
use mila_core::{DType, Shape, Tensor, with_element};
use mila_nn::Source;

use super::AGAIN;
use super::blocks::Form;
use super::header::Entry;
use crate::formats::stored_tensor::Opened;

/// The units that are read at once, so that their bytes are unpacked from the cache.
const UNITS_AT_ONCE: usize = 4096;

pub(super) struct Stored {
    pub file: Arc<Opened>,
    pub entry: Entry,
}

impl Source for Stored {
    fn shape(&self) -> Shape {
        self.entry.shape
    }

    fn dtype(&self) -> DType {
        if let Form::Float(dtype) = self.entry.kind.form { dtype } else { DType::F32 }
    }

    fn read(&self) -> Result<Tensor> {
        let Opened { file, device } = &*self.file;
        let Form::Float(dtype) = self.entry.kind.form else { return self.read_codes()?.to_tensor(device) };
        let mut tensor = Tensor::zeros(self.shape(), dtype, device)?;
        with_element!(dtype, T => tensor.write_with(|values: &mut [T]| file.read_at(self.entry.offset, bytemuck::cast_slice_mut(values))))?;
        Ok(tensor)
    }

    fn is_on_disk(&self) -> bool {
        true
    }

    fn code_layout(&self) -> Option<Layout> {
        self.entry.kind.layout(self.shape().width())
    }

    fn read_codes(&self) -> Result<Codes> {
        let Entry { ref name, shape, kind, offset, bytes } = self.entry;
        let (Form::Codes { unpack, .. }, Some(layout)) = (kind.form, self.code_layout()) else {
            bail!("`{name}` is not quantized")
        };
        let mut all = Codes::with_layout(shape, DType::F32, layout)?;
        let units = bytes / kind.bytes;
        let [code_bytes, floats] = [all.codes.len() / units, all.scales.len() / units];
        let mut targets = all.codes.chunks_exact_mut(code_bytes).zip(all.scales.chunks_exact_mut(floats));
        let mut codes = vec![0; kind.values];
        let mut buffer = vec![0; bytes.min(UNITS_AT_ONCE * kind.bytes)];
        for start in (0..bytes).step_by(buffer.len()) {
            let stored = &mut buffer[..(bytes - start).min(UNITS_AT_ONCE * kind.bytes)];
            self.file.file.read_at(offset + start as u64, stored)?;
            for (unit, (to, floats)) in stored.chunks_exact(kind.bytes).zip(&mut targets) {
                unpack(unit, &mut codes, floats);
                layout.write_codes(&codes, to);
            }
        }
        let is_sound = all.scales.iter().all(|scale| scale.is_finite());
        ensure!(is_sound, "`{name}` has a scale that is not finite, so the file is damaged; {AGAIN}");
        Ok(all)
    }
}
