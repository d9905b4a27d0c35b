//! Lists the files of `cuda/` for `src/lib.rs`, so that a new one is embedded without being named anywhere.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=cuda");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);

    let mut names = Vec::new();
    for entry in fs::read_dir("cuda")? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    // Editors leave hidden files beside those that they have open.
    names.retain(|name| !name.starts_with('.'));
    // The key of the kernel cache hashes the files in this order.
    names.sort();

    for extension in ["cu", "cuh"] {
        let mut list = String::from("&[\n");
        for name in names.iter().filter(|name| name.ends_with(&format!(".{extension}"))) {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", {name:?})"#);
            writeln!(list, "    File {{ name: {name:?}, text: include_str!({path}) }},")?;
        }
        list.push(']');
        fs::write(out_dir.join(format!("{extension}.rs")), list)?;
    }
    Ok(())
}
