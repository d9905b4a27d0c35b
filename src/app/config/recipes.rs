//! The configs that are built into the binary.

use std::path::PathBuf;

macro_rules! recipes {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../configs/", $name, ".json")))),*]
    };
}

const RECIPES: &[(&str, &str)] = recipes![
    "quickstart",
    "shakespeare-char",
    "shakespeare-fast",
    "llama-small",
    "moe-small",
    "hybrid-small",
    "gpt2-124m",
    "smollm2-lora",
    "smollm2-dpo",
    "smollm2-distill",
    "bench/char",
    "bench/llama",
    "bench/moe",
    "bench/gpt2",
    "bench/llama-int",
    "bench/gpt2-int"
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|recipe| recipe.0)
}

/// The JSON of a recipe, by its name or by its path in a checkout.
pub(super) fn find(name: &str) -> Option<&'static str> {
    let name = name.strip_prefix("configs/").unwrap_or(name);
    let name = name.strip_suffix(".json").unwrap_or(name);
    RECIPES.iter().find(|recipe| recipe.0 == name).map(|recipe| recipe.1)
}

#[cfg(feature = "cli")]
pub(crate) fn is_recipe(name: &str) -> bool {
    find(name).is_some()
}

/// The `configs` folder of the checkout that the current folder is in: what a recipe's paths start from.
pub(super) fn checkout_folder() -> Option<PathBuf> {
    let here = std::env::current_dir().ok()?;
    let root = here
        .ancestors()
        .find(|root| root.join("configs/quickstart.json").is_file() && root.join("mila-core").is_dir())?;
    Some(root.join("configs"))
}
