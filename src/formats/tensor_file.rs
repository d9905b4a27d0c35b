//! Safetensors files as state dicts.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mila_core::{Device, Shape, with_element};
use mila_nn::StateDict;
use safetensors::tensor::{Metadata, TensorInfo};

use super::quantized_tensor;
use super::stored_tensor::{DTYPES, Opened, Stored};
use crate::io::files::{self, PinnedFile};

/// The limit that the `safetensors` library sets.
const LONGEST_HEADER: u64 = 100_000_000;

/// The length of a file's header, and its contents.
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
            if let Some(codes) = quantized_tensor::join(&name, &notes, &mut tensors)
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

/// Writes the bytes of a safetensors file to `out`.
pub(crate) fn serialize_safetensors(dict: &StateDict, out: &mut dyn Write) -> Result<()> {
    // Wider types go first, which keeps every float tensor aligned.
    let mut entries: Vec<_> = dict.iter().collect();
    entries.sort_by_key(|(_, source)| {
        (source.code_layout().is_some(), std::cmp::Reverse(source.dtype().bytes()))
    });
    let mut listed = Vec::new();
    let mut notes = HashMap::from([("format".into(), "pt".into())]);
    for &(name, source) in &entries {
        if let Some(layout) = source.code_layout() {
            let (own, (key, description)) = quantized_tensor::describe(name, &**source, layout)?;
            listed.extend(own);
            notes.insert(key, description);
        } else {
            let dtype = DTYPES
                .iter()
                .find(|pair| pair.0 == source.dtype())
                .context("safetensors lacks that dtype")?
                .1;
            listed.push((name.into(), dtype, source.shape().to_vec()));
        }
    }
    let mut infos = Vec::new();
    let mut start = 0;
    for (name, dtype, shape) in listed {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }
    let mut header = serde_json::to_value(Metadata::new(Some(notes), infos)?)?;
    // A hash map's order would make each file's bytes differ.
    header["__metadata__"].sort_all_objects();
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for (name, source) in entries {
        if source.code_layout().is_some() {
            let codes = source.read_codes().with_context(|| format!("can't read `{name}`"))?;
            for bytes in quantized_tensor::contents(&codes) {
                out.write_all(bytes)?;
            }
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
