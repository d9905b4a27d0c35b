//! What a family's file is written with. Start at [`family::Family`].

pub(super) mod activation;
pub(crate) mod family;
pub(crate) mod gguf;
pub(super) mod layers;
pub(super) mod llama_like;
pub(crate) mod names;
pub(crate) mod outline;
pub(crate) mod rope;
pub(crate) mod settings;
pub(super) mod window;
