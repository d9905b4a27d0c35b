//! Safetensors files as state dicts.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mila_core::{DType, Device, Shape, Tensor, with_element};
use mila_nn::{Source, StateDict};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::code_lists;
use crate::io::files::{self, PinnedFile};

const DTYPES: [(DType, Dtype); 5] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::BF16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I32, Dtype::I32),
];

/// The limit that the `safetensors` library sets.
const LONGEST_HEADER: u64 = 100_000_000;

struct Opened {
    file: PinnedFile,
    device: Device,
}

/// One tensor of a file.
pub(super) struct Stored {
    file: Arc<Opened>,
    offset: usize,
    shape: Shape,
    stored: Dtype,
}

impl Stored {
    pub fn device(&self) -> &Device {
        &self.file.device
    }

    pub fn is(&self, dtype: Dtype, shape: &[usize]) -> bool {
        self.stored == dtype && *self.shape == *shape
    }

    /// `target` has the tensor's size.
    pub fn read_into(&self, target: &mut [u8]) -> Result<()> {
        self.file.file.read_at(self.offset as u64, target)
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
        self.known_dtype().unwrap_or(DType::F32)
    }

    fn read(&self) -> Result<Tensor> {
        let dtype = self.known_dtype().with_context(|| {
            format!("it is stored as {}; mila reads F64, F32, BF16, F16 and I32", self.stored)
        })?;
        let mut tensor = Tensor::zeros(self.shape, dtype, &self.file.device)?;
        with_element!(dtype, T => tensor.write_with(|values: &mut [T]| self.read_into(bytemuck::cast_slice_mut(values))))?;
        Ok(tensor)
    }

    fn is_on_disk(&self) -> bool {
        true
    }
}

/// The length of a file's header, and what that says.
fn read_header(file: &PinnedFile) -> Result<(usize, Metadata)> {
    const AGAIN: &str = "fetch or copy it again";
    let cut = || {
        format!("its {} bytes are not what its header promises, as after a cut download; {AGAIN}", file.len())
    };
    let opening = file.read_up_to(0, 32)?;
    if opening.starts_with(b"version https://git-lfs") {
        bail!("it is a Git LFS pointer, not the weights; run `git lfs pull` in its repository");
    }
    let length = u64::from_le_bytes(*opening.first_chunk().with_context(cut)?);
    ensure!(
        length <= LONGEST_HEADER,
        "it is not a safetensors file, or its header is over the limit of 100 MB; {AGAIN}"
    );
    let data_bytes = file.len().checked_sub(8 + length).with_context(cut)?;
    let metadata: Metadata = serde_json::from_slice(&file.read_up_to(8, length as usize)?)
        .map_err(|error| anyhow!("it is damaged, or is not a safetensors file ({error}); {AGAIN}"))?;
    ensure!(metadata.data_len() as u64 == data_bytes, cut());
    Ok((length as usize, metadata))
}

/// Opens a safetensors file and reads only its header. Each tensor is read onto `device` when it
/// is asked for, so a module that loads the dict can evict its weights.
///
/// ```
/// # let (run, folder) = (std::path::Path::new("tests/fixtures/formats/version-1"), tempfile::tempdir()?);
/// let weights = mila::read_safetensors(run.join("model.safetensors"), &mila::default_device()?)?;
/// assert_eq!(*weights.get("embedding.wte")?.shape(), [4, 4]);
/// mila::write_safetensors(folder.path().join("copy.safetensors"), &weights)?;
/// # Ok::<(), mila::Error>(())
/// ```
pub fn read_safetensors(path: impl AsRef<Path>, device: &Device) -> Result<StateDict> {
    let path = path.as_ref();
    let read = || -> Result<StateDict> {
        let file = PinnedFile::open(path)?;
        let (header, metadata) = read_header(&file)?;
        let file = Arc::new(Opened { file, device: device.clone() });
        let mut dict = StateDict::new();
        let mut tensors = HashMap::new();
        let notes = metadata.metadata().clone().unwrap_or_default();
        for (name, info) in metadata.tensors() {
            let offset = 8 + header + info.data_offsets.0;
            let shape = Shape::try_from(&info.shape[..])?;
            tensors.insert(name, Stored { file: file.clone(), offset, shape, stored: info.dtype });
        }
        for name in metadata.offset_keys() {
            if let Some(codes) = code_lists::join(&name, &notes, &mut tensors)
                .with_context(|| format!("`{name}` is quantized"))?
            {
                dict.insert_source(name, codes);
            } else if let Some(stored) = tensors.remove(&name) {
                dict.insert_source(name, Arc::new(stored));
            }
        }
        Ok(dict)
    };
    read().with_context(|| format!("can't read {}", path.display()))
}

/// Writes a safetensors file atomically, a tensor at a time, with the metadata that transformers asks for.
pub fn write_safetensors(path: impl AsRef<Path>, dict: &StateDict) -> Result<()> {
    files::write_atomically(path.as_ref(), |out| serialize_safetensors(dict, out))
}

/// Gives `out` the bytes of that file.
pub(crate) fn serialize_safetensors(dict: &StateDict, out: &mut dyn Write) -> Result<()> {
    // Wider types go first, which keeps every float tensor aligned.
    let mut entries: Vec<_> = dict.iter().collect();
    entries
        .sort_by_key(|(_, source)| (source.code_bits().is_some(), std::cmp::Reverse(source.dtype().bytes())));
    let mut lists = Vec::new();
    let mut notes = HashMap::from([("format".into(), "pt".into())]);
    for &(name, source) in &entries {
        if let Some(bits) = source.code_bits() {
            let (own, (key, description)) = code_lists::describe(name, &**source, bits)?;
            lists.extend(own);
            notes.insert(key, description);
        } else {
            let dtype = DTYPES
                .iter()
                .find(|pair| pair.0 == source.dtype())
                .context("safetensors lacks that dtype")?
                .1;
            lists.push((name.into(), dtype, source.shape().to_vec()));
        }
    }
    let mut end = 0;
    let place = |(name, dtype, shape): code_lists::List| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let mut header =
        serde_json::to_value(Metadata::new(Some(notes), lists.into_iter().map(place).collect())?)?;
    // A hash map's order would make each file's bytes differ.
    header["__metadata__"].sort_all_objects();
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for (name, source) in entries {
        if source.code_bits().is_some() {
            let codes = source.read_codes().with_context(|| format!("can't read `{name}`"))?;
            code_lists::contents(&codes).into_iter().try_for_each(|bytes| out.write_all(bytes))?;
            continue;
        }
        let tensor = dict.get(name)?;
        ensure!(
            (tensor.shape(), tensor.dtype()) == (source.shape(), source.dtype()),
            "`{name}` is not as its source declared"
        );
        with_element!(tensor.dtype(), T => tensor.read_with(|values: &[T]| Ok(out.write_all(bytemuck::cast_slice(values))?)))?;
    }
    Ok(())
}
