//! Choosing one library among the files that go by its names.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use elf::ElfStream;
use elf::endian::AnyEndian;

use super::Version;
use super::binding::address_in;
use super::folders::{self, Place};

/// What to look for.
pub struct Wanted<'a> {
    /// Its name in messages, such as `NVRTC`.
    pub name: &'static str,
    /// Its file names, best first. Each may come with a reason to pass it over that shows in the name alone.
    pub files: Vec<(String, Option<String>)>,
    /// How the names start of the files beside it that it loads by name, and would not find.
    pub companion: Option<&'static str>,
    /// Gives its version, or says why it does not suit.
    pub examine: &'a dyn Fn(&libloading::Library) -> Result<Version>,
    /// How to get one that suits.
    pub advice: String,
}

/// A loaded library that suits.
pub struct Library {
    pub(super) handle: libloading::Library,
    _companions: Vec<libloading::Library>,
    pub path: PathBuf,
    pub version: Version,
}

/// The outcome of looking for a library.
pub struct Search {
    pub name: &'static str,
    pub chosen: Option<Library>,
    /// The files that came before the chosen one, and why each does not suit.
    pub passed_over: Vec<String>,
    pub advice: String,
}

/// Refuses a library that a download or a copy has cut short. The loader would map it anyway, and die of SIGBUS.
fn expect_whole(path: &Path) -> Result<()> {
    let file = fs::File::open(path).context("it can't be read")?;
    let bytes = file.metadata()?.len();
    let is_whole = ElfStream::<AnyEndian, _>::open_stream(file).is_ok_and(|elf| {
        elf.segments().iter().all(|segment| segment.p_offset.saturating_add(segment.p_filesz) <= bytes)
    });
    ensure!(is_whole || cfg!(windows), "it is cut short or damaged; install it again");
    Ok(())
}

fn open(path: &Path) -> Result<libloading::Library> {
    // SAFETY: loading one of NVIDIA's libraries runs only its initialisers.
    Ok(unsafe { libloading::Library::new(path) }?)
}

/// Loads the files in `folder` whose names start with `prefix`, and go on with this major version if there is one.
fn open_companions(folder: &Path, prefix: &str, major: &str) -> Result<Vec<libloading::Library>> {
    let start = format!("{prefix}{major}");
    let mut companions = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&start) {
            expect_whole(&entry.path()).with_context(|| format!("it needs {}", entry.path().display()))?;
            companions.extend(open(&entry.path()));
        }
    }
    Ok(companions)
}

/// The file that the system's loader took for a bare name.
#[cfg(target_os = "linux")]
fn loaded_path(name: &Path) -> Option<PathBuf> {
    use std::ffi::{CStr, CString, OsStr};
    use std::os::unix::ffi::OsStrExt;

    /// The first fields of glibc's and musl's `link_map`.
    #[repr(C)]
    struct LinkMap {
        _address: usize,
        path: *const libc::c_char,
    }
    let name = CString::new(name.as_os_str().as_bytes()).ok()?;
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the library is loaded already, and the caller keeps it so while its map is read.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let status = libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        libc::dlclose(handle);
        (status == 0).then(|| OsStr::from_bytes(CStr::from_ptr((*map).path).to_bytes()).into())
    }
}

#[cfg(not(target_os = "linux"))]
fn loaded_path(_: &Path) -> Option<PathBuf> {
    None
}

impl Wanted<'_> {
    fn load(&self, path: &Path) -> Result<Library> {
        let mut companions = Vec::new();
        if let Some((prefix, folder)) = self.companion.zip(path.parent()) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let after = name.rsplit_once(if cfg!(windows) { "64_" } else { ".so." });
            let major = after.and_then(|(_, version)| version.get(..2)).unwrap_or("");
            companions = open_companions(folder, prefix, major)?;
        }
        let handle = open(path)?;
        Ok(Library { version: (self.examine)(&handle)?, handle, _companions: companions, path: path.into() })
    }

    /// Takes the first file that suits.
    pub fn search(self, places: &[Place]) -> Search {
        let mut search = Search {
            name: self.name,
            chosen: None,
            passed_over: Vec::new(),
            advice: folders::with_override(&self.advice),
        };
        let mut tried = HashSet::new();
        let mut damaged = HashSet::new();
        for (place, (file, fault)) in
            places.iter().flat_map(|place| self.files.iter().map(move |file| (place, file)))
        {
            let mut path = PathBuf::from(file);
            // This keeps what the loader found in place until it is examined.
            let mut _found = None;
            let mut fault = fault.clone();
            match place {
                Place::Folder(folder) if folder.join(file).symlink_metadata().is_err() => continue,
                Place::Folder(folder) => {
                    path = folder.join(file);
                    if let Err(error) = expect_whole(&path) {
                        damaged.insert(file);
                        fault = Some(format!("{error:#}"));
                    }
                }
                // The loader would take the damaged file.
                Place::Loader if damaged.contains(file) => continue,
                Place::Loader => {
                    let Ok(found) = open(&path) else { continue };
                    _found = Some(found);
                    path = loaded_path(&path).unwrap_or(path);
                }
            }
            if !tried.insert(fs::canonicalize(&path).unwrap_or_else(|_| path.clone())) {
                continue;
            }
            match fault.map_or_else(|| self.load(&path), |fault| Err(anyhow!("{fault}"))) {
                Ok(library) => return Search { chosen: Some(library), ..search },
                Err(error) => search.passed_over.push(format!("{}: {error:#}", path.display())),
            }
        }
        search
    }
}

impl Search {
    /// The chosen library, or else what was found instead and what to install.
    pub fn get(&self) -> Result<&Library> {
        let Self { name, chosen, passed_over, advice } = self;
        chosen.as_ref().ok_or_else(|| match &passed_over[..] {
            [] => anyhow!("{name} was not found; {advice}"),
            files => anyhow!("no {name} that suits was found ({}); {advice}", files.join("; ")),
        })
    }

    /// The address of one of the chosen library's functions.
    pub fn address(&self, function: &str) -> Result<usize> {
        address_in(&self.get()?.handle, function)
    }
}
