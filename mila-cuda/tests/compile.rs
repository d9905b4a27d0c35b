//! Every kernel compiles to a cubin, without spills. It needs NVRTC but no GPU: see scripts/check-cuda.

use mila_cuda::compile::Unit;

const STRICT: &[&str] = &["--ptxas-options=-warn-spills", "--ptxas-options=-Werror"];

fn compile_all(architecture: u32) {
    let failures =
        Unit::all(architecture).into_iter().filter_map(|unit| match unit.compile(architecture, STRICT) {
            Ok(cubin) if cubin.starts_with(b"\x7fELF") => None,
            Ok(_) => Some(format!("{unit:?} did not give a cubin; this must run with NVIDIA's NVRTC")),
            Err(error) => Some(format!("{error:#}")),
        });
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs NVRTC"]
fn sm_75() {
    compile_all(75);
}

#[test]
#[ignore = "needs NVRTC"]
fn sm_80() {
    compile_all(80);
}

#[test]
#[ignore = "needs NVRTC"]
fn sm_90() {
    compile_all(90);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_spill_is_an_error() {
    let unit = Unit::all(80).into_iter().find(|unit| unit.file == "flash_backward.cu").unwrap();
    let starved = [STRICT, &["--ptxas-options=-override-directive-values", "--maxrregcount=32"]].concat();
    let error = format!("{:#}", unit.compile(80, &starved).unwrap_err());
    assert!(error.contains("spill"), "{error}");
}
