//! The folders where NVIDIA's libraries are looked for.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// Lists the only folders to look in, as `PATH` does.
const ONLY_VARIABLE: &str = "MILA_CUDA_LIBRARIES";
/// Where the system's loader looks first.
const LOADER_VARIABLE: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
/// Where drivers are installed, by distributions, containers, WSL and NixOS. The loader's choice may be a stub.
const DRIVER_FOLDERS: [&str; 7] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
    "/usr/lib/wsl/lib",
    "/run/opengl-driver/lib",
];

/// A place to look in.
pub enum Place {
    Folder(PathBuf),
    /// Wherever the system's loader finds a file of the name.
    Loader,
}

/// The folders that a variable lists. A relative one depends on where the command is run, and is left out.
fn listed(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|folder| folder.is_absolute()).collect()
}

/// The entries of a folder whose names start with `prefix`, in falling order of name.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths = Vec::from_iter(matching.map(|entry| entry.path()));
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// The library folders of a toolkit, or of one of NVIDIA's pip packages.
fn of_toolkit(root: &Path) -> Vec<PathBuf> {
    let names: &[&str] = if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib64", "lib"] };
    let mut folders = Vec::from_iter(names.iter().map(|name| root.join(name)));
    folders.extend(children(&root.join("targets"), "").iter().map(|target| target.join("lib")));
    folders
}

/// The library folders of NVIDIA's packages in a `site-packages`: `nvidia/cu13` for CUDA 13, and one each for CUDA 12.
fn of_packages(site: &Path) -> Vec<PathBuf> {
    children(&site.join("nvidia"), "").iter().flat_map(|package| of_toolkit(package)).collect()
}

/// The library folders of what pip has installed under a Python prefix.
fn of_python(prefix: &Path) -> Vec<PathBuf> {
    let versions =
        if cfg!(windows) { vec![prefix.join("Lib")] } else { children(&prefix.join("lib"), "python") };
    let sites =
        versions.iter().flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)));
    sites.flat_map(|site| of_packages(&site)).collect()
}

/// The prefixes of the programs of this name on `PATH`.
fn prefixes_with(program: &str) -> Vec<PathBuf> {
    let file = format!("{program}{}", env::consts::EXE_SUFFIX);
    let folders = listed("PATH").into_iter().filter(|folder| folder.join(&file).is_file());
    // Python itself lies in its prefix on Windows, outside a virtual environment.
    folders.flat_map(|folder| Vec::from_iter(folder.ancestors().take(2).map(PathBuf::from))).collect()
}

/// The prefixes of the Pythons that pyenv, asdf or mise keeps, if `prefix` is that tool's own folder.
fn managed_pythons(prefix: &Path) -> Vec<PathBuf> {
    let folders = if prefix.join("shims").is_dir() { &["versions", "installs/python"][..] } else { &[] };
    folders.iter().flat_map(|folder| children(&prefix.join(folder), "")).collect()
}

fn only() -> Option<Vec<Place>> {
    let list = env::var_os(ONLY_VARIABLE).filter(|list| !list.is_empty())?;
    Some(
        env::split_paths(&list)
            .filter_map(|folder| std::path::absolute(folder).ok())
            .map(Place::Folder)
            .collect(),
    )
}

/// Advice on a missing library, with the variable that narrows the search if that is set.
pub fn with_override(advice: &str) -> String {
    match only() {
        Some(_) => {
            format!("only the folders in {ONLY_VARIABLE} were searched, so add its folder there, or {advice}")
        }
        None => advice.into(),
    }
}

pub fn for_driver() -> Vec<Place> {
    only().unwrap_or_else(|| {
        let named = listed(LOADER_VARIABLE).into_iter().map(Place::Folder);
        named
            .chain([Place::Loader])
            .chain(DRIVER_FOLDERS.map(|folder| Place::Folder(folder.into())))
            .collect()
    })
}

/// Where NVRTC, cuBLAS and NCCL may be. What the user has activated or named comes before what merely is installed.
pub fn for_toolkit() -> Vec<Place> {
    if let Some(only) = only() {
        return only;
    }
    let mut first = listed(LOADER_VARIABLE);
    first.extend(listed("PYTHONPATH").iter().flat_map(|site| of_packages(site)));
    first.extend(listed("VIRTUAL_ENV").iter().flat_map(|prefix| of_python(prefix)));
    for prefix in listed("CONDA_PREFIX") {
        first.extend(of_toolkit(&if cfg!(windows) { prefix.join("Library") } else { prefix.clone() }));
        first.extend(of_python(&prefix));
    }
    first.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(listed).flat_map(|root| of_toolkit(&root)));

    let mut toolkits = prefixes_with("nvcc");
    toolkits.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    toolkits.extend(children(Path::new("/usr/local"), "cuda-"));
    let mut pythons = prefixes_with(if cfg!(windows) { "python" } else { "python3" });
    pythons.extend(pythons.clone().iter().flat_map(|prefix| managed_pythons(prefix)));
    pythons.extend(env::home_dir().map(|home| home.join(".local")));
    pythons.push("/usr/local".into());
    let later = toolkits
        .iter()
        .flat_map(|root| of_toolkit(root))
        .chain(pythons.iter().flat_map(|prefix| of_python(prefix)));

    first.into_iter().map(Place::Folder).chain([Place::Loader]).chain(later.map(Place::Folder)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shim_leads_to_its_tools_pythons() {
        for python in ["versions/3.12.1", "installs/python/3.12.1"] {
            let tool = tempfile::tempdir().unwrap();
            fs::create_dir_all(tool.path().join(python)).unwrap();
            assert!(managed_pythons(tool.path()).is_empty());
            fs::create_dir(tool.path().join("shims")).unwrap();
            assert_eq!(managed_pythons(tool.path()), [tool.path().join(python)]);
        }
    }
}
