//! What is stored on disk: tensor files and model folders.

mod code_lists;
pub(crate) mod folder;
mod tensor_file;
pub(crate) mod version;

pub(crate) use tensor_file::serialize_safetensors;
pub use tensor_file::{read_safetensors, write_safetensors};
