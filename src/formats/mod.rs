//! Models on disk: safetensors, mila's own folders, Hugging Face folders and the hub, PEFT adapters and GGUF.

pub(crate) mod export;
mod families;
pub(crate) mod folder;
pub(crate) mod generation;
pub(crate) mod gguf;
pub(crate) mod hf;
#[cfg(feature = "hub")]
mod hub;
pub(crate) mod locate;
pub(crate) mod mapping;
pub(crate) mod open;
pub(crate) mod peft;
mod quantized_tensor;
mod stored_tensor;
mod tensor_file;
pub(crate) mod trained_on;
pub(crate) mod version;

pub(crate) use tensor_file::serialize_safetensors;
pub use tensor_file::{read_safetensors, write_safetensors};
