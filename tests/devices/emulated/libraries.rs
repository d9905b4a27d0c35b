//! Finding NVIDIA's libraries in installations as people have them. The files are links to the emulator's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::process::{Outcome, mila, text};

/// A made-up machine, in a folder.
struct Machine(TempDir);

impl Machine {
    /// Each link is `(path on the machine, file of the emulator)`.
    fn new(links: &[(&str, &str)]) -> Self {
        let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap();
        let emulator = std::env::split_paths(&folders).find(|folder| folder.join("others").exists()).unwrap();
        let machine = Self(tempfile::tempdir().unwrap());
        for (path, file) in links {
            fs::create_dir_all(machine.path(path).parent().unwrap()).unwrap();
            symlink(emulator.join(file), machine.path(path)).unwrap();
        }
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Runs the command. In a variable's value, `~` stands for the machine's folder.
    fn run(&self, arguments: &[&str], settings: &[(&str, &str)]) -> Outcome {
        let cleared =
            ["LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"];
        let all = cleared.map(|name| (name, "")).into_iter().chain(settings.iter().copied());
        let owned = Vec::from_iter(all.map(|(name, value)| (name, value.replace('~', text(self.0.path())))));
        mila(arguments, &Vec::from_iter(owned.iter().map(|(name, value)| (*name, value.as_str()))))
    }

    /// What `doctor` says of the driver, NVRTC and cuBLAS, with paths as on the machine. It sees no GPU, which
    /// spares it the kernels' check.
    fn libraries(&self, settings: &[(&str, &str)]) -> [Value; 3] {
        let report = self.run(&["doctor"], &[settings, &[("CUDA_HOST_GPUS", "0")]].concat()).json;
        assert_eq!(report["cuda"]["compiled_for"], 80, "{report}");
        let libraries = report["cuda"]["libraries"].to_string().replace(text(self.0.path()), "~");
        let libraries: Vec<Value> = serde_json::from_str(&libraries).unwrap();
        std::array::from_fn(|index| libraries[index].clone())
    }
}

const DRIVER: (&str, &str) = ("driver/libcuda.so.1", "libcuda.so.1");
const STUB: &str = "others/libcuda-stub.so";

#[test]
#[ignore = "needs the emulator"]
fn libraries_are_found_in_pip_conda_and_the_toolkit() {
    let site = "lib/python3.12/site-packages/nvidia";
    let table = [
        ("VIRTUAL_ENV", [format!("{site}/cu13/lib"), format!("{site}/cu13/lib")]),
        ("VIRTUAL_ENV", [format!("{site}/cuda_nvrtc/lib"), format!("{site}/cublas/lib")]),
        ("PYTHONPATH", ["nvidia/cu13/lib".into(), "nvidia/cu13/lib".into()]),
        ("CONDA_PREFIX", ["lib".into(), format!("{site}/cu13/lib")]),
        ("CUDA_HOME", ["lib64".into(), "targets/x86_64-linux/lib".into()]),
    ];
    for (variable, folders) in table {
        let nvrtc = format!("prefix/{}/libnvrtc.so.13", folders[0]);
        let cublas = format!("prefix/{}/libcublas.so.13", folders[1]);
        let machine = Machine::new(&[DRIVER, (&nvrtc, "libnvrtc.so.13"), (&cublas, "libcublas.so.13")]);
        let [_, found_nvrtc, found_cublas] =
            machine.libraries(&[("LD_LIBRARY_PATH", "~/driver"), (variable, "~/prefix")]);
        assert_eq!(
            [&found_nvrtc["path"], &found_cublas["path"]],
            [&format!("~/{nvrtc}"), &format!("~/{cublas}")]
        );
    }
}

#[test]
#[ignore = "needs the emulator"]
fn an_old_library_and_a_stub_are_passed_over_for_good_ones() {
    let machine = Machine::new(&[
        ("old/libcuda.so.1", STUB),
        ("old/libcuda.so", STUB),
        ("old/libnvrtc.so", "others/libnvrtc.so.11"),
        DRIVER,
        ("new/libnvrtc.so.13", "libnvrtc.so.13"),
        ("new/libcublas.so.13", "libcublas.so.13"),
    ]);
    let settings = [("LD_LIBRARY_PATH", "~/old:~/driver:~/new")];
    let [driver, nvrtc, _] = machine.libraries(&settings);
    assert_eq!([&driver["path"], &nvrtc["path"]], ["~/driver/libcuda.so.1", "~/new/libnvrtc.so.13"]);
    assert_eq!(
        driver["passed_over"][0],
        "~/old/libcuda.so.1: it is the toolkit's stub, which is only for linking"
    );
    assert_eq!(nvrtc["passed_over"][0], "~/old/libnvrtc.so: it is for CUDA 11, which is too old");
    assert!(machine.run(&["inspect", "bench/char", "--device", "cuda"], &settings).succeeded);
}

#[test]
#[ignore = "needs the emulator"]
fn a_damaged_installation_is_passed_over() {
    let machine = Machine::new(&[
        DRIVER,
        ("link/libnvrtc.so.13", "no such file"),
        ("good/libnvrtc.so.13", "libnvrtc.so.13"),
    ]);
    let whole = fs::read(machine.path("good/libnvrtc.so.13")).unwrap();
    // Away from its headers, the emulator's NVRTC loads and can't compile, as NVIDIA's does without its built-ins.
    for (folder, bytes) in [("cut", whole.len() / 3), ("alone", whole.len())] {
        fs::create_dir(machine.path(folder)).unwrap();
        fs::write(machine.path(folder).join("libnvrtc.so.13"), &whole[..bytes]).unwrap();
    }
    let [_, nvrtc, _] = machine.libraries(&[("LD_LIBRARY_PATH", "~/driver:~/link:~/cut:~/alone:~/good")]);
    assert_eq!(nvrtc["path"], "~/good/libnvrtc.so.13");
    for (index, reason) in ["it can't be read", "it is cut short", "it can't compile"].into_iter().enumerate()
    {
        assert!(nvrtc["passed_over"][index].as_str().unwrap().contains(reason), "{nvrtc}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn the_newest_version_that_the_driver_runs_is_chosen() {
    let machine = Machine::new(&[
        DRIVER,
        ("both/libnvrtc.so", "libnvrtc.so.13"),
        ("both/libnvrtc.so.13", "libnvrtc.so.13"),
        ("both/libcublas.so.13", "libcublas.so.13"),
        ("both/libnvrtc.so.12", "others/libnvrtc.so.12"),
        ("both/libcublas.so.12", "others/libcublas.so.12"),
    ]);
    for (driver, expected) in [("13000", "13.0"), ("12080", "12.4")] {
        let [_, nvrtc, cublas] =
            machine.libraries(&[("LD_LIBRARY_PATH", "~/driver:~/both"), ("CUDA_HOST_DRIVER", driver)]);
        assert_eq!([&nvrtc["version"], &cublas["version"]], [expected; 2], "{driver}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_that_cannot_open_says_why_whether_or_not_it_was_asked_for() {
    let machine = Machine::new(&[
        DRIVER,
        ("stubs/libcuda.so", STUB),
        ("nvrtc/libnvrtc.so.13", "libnvrtc.so.13"),
        ("cublas/libcublas.so.13", "libcublas.so.13"),
    ]);
    let all = "~/driver:~/nvrtc:~/cublas";
    let table: [(&str, &str, &[&str]); 5] = [
        (all, "12020", &["the driver runs CUDA 12.2, and mila needs 12.4"]),
        (
            all,
            "12080",
            &[
                "it is for CUDA 13, but the driver runs only CUDA 12.8",
                "pip install nvidia-cuda-nvrtc-cu12",
                "pip install nvidia-cublas-cu12",
            ],
        ),
        (
            "~/driver:~/cublas",
            "13000",
            &[
                "NVRTC was not found; only the folders in MILA_CUDA_LIBRARIES",
                "run `pip install 'nvidia-cuda-nvrtc==13.*'`",
            ],
        ),
        ("~/driver:~/nvrtc", "13000", &["cuBLAS was not found"]),
        (
            "~/stubs:~/nvrtc:~/cublas",
            "13000",
            &["libcuda.so: it is the toolkit's stub", "install NVIDIA's driver"],
        ),
    ];
    for (folders, driver, reasons) in table {
        let settings = [("MILA_CUDA_LIBRARIES", folders), ("CUDA_HOST_DRIVER", driver)];
        let says_why = |outcome: &Outcome| reasons.iter().all(|reason| outcome.errors.contains(reason));
        let asked = machine.run(&["inspect", "bench/char", "--device", "cuda"], &settings);
        let unasked = machine.run(&["inspect", "bench/char"], &settings);
        assert!(!asked.succeeded && says_why(&asked), "{}", asked.errors);
        assert!(
            unasked.succeeded && unasked.errors.contains("using the CPU") && says_why(&unasked),
            "{}",
            unasked.errors
        );
    }
}
