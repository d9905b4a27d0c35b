//! One tensor of a safetensors file, which is read when it is asked for.

use std::sync::Arc;

use anyhow::{Context, Result};
use mila_core::{DType, Device, Shape, Tensor, with_element};
use mila_nn::Source;
use safetensors::Dtype;

use crate::io::files::PinnedFile;

/// Our dtypes, each with safetensors' name for it.
pub(super) const DTYPES: [(DType, Dtype); 5] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::BF16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I32, Dtype::I32),
];

/// A file, and the device that its tensors are read onto.
pub(super) struct Opened {
    pub file: PinnedFile,
    pub device: Device,
}

pub(super) struct Stored {
    pub file: Arc<Opened>,
    /// Where its bytes start in the file.
    pub offset: usize,
    pub shape: Shape,
    pub stored: Dtype,
}

impl Stored {
    pub fn device(&self) -> &Device {
        &self.file.device
    }

    pub fn is(&self, dtype: Dtype, shape: &[usize]) -> bool {
        self.stored == dtype && *self.shape == *shape
    }

    /// Reads its bytes into `target`, which has exactly their size.
    pub fn read_into(&self, target: &mut [u8]) -> Result<()> {
        self.file.file.read_at(self.offset as u64, target)
    }

    /// PyTorch's integers, such as a batch norm's count of batches, as i32.
    fn read_narrowed(&self) -> Result<Tensor> {
        let mut wide = vec![0i64; self.shape.elements()];
        self.read_into(bytemuck::cast_slice_mut(&mut wide))?;
        let narrow = wide.into_iter().map(|value| {
            i32::try_from(value)
                .ok()
                .with_context(|| format!("it holds {value}, and mila's integers have 32 bits"))
        });
        Tensor::from_slice(&narrow.collect::<Result<Vec<_>>>()?, self.shape, self.device())
    }

    fn known_dtype(&self) -> Option<DType> {
        DTYPES.iter().find(|pair| pair.1 == self.stored).map(|pair| pair.0)
    }
}

impl Source for Stored {
    fn shape(&self) -> Shape {
        self.shape
    }

    /// A type that mila lacks is an error only if the tensor is read: files hold masks that nobody needs.
    fn dtype(&self) -> DType {
        self.known_dtype().unwrap_or(if self.stored == Dtype::I64 { DType::I32 } else { DType::F32 })
    }

    fn read(&self) -> Result<Tensor> {
        if self.stored == Dtype::I64 {
            return self.read_narrowed();
        }
        let dtype = self.known_dtype().with_context(|| {
            format!("it is stored as {}; mila reads F64, F32, BF16, F16, I32 and I64", self.stored)
        })?;
        let mut tensor = Tensor::zeros(self.shape, dtype, &self.file.device)?;
        with_element!(dtype, T => tensor.write_with(|values: &mut [T]| self.read_into(bytemuck::cast_slice_mut(values))))?;
        Ok(tensor)
    }

    fn is_on_disk(&self) -> bool {
        true
    }
}
