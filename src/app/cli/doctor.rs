//! `mila doctor`

use anyhow::Result;
use serde::Serialize;

use super::output::Output;
use crate::app::doctor::{CardReport, Diagnosis, LibraryReport, diagnose};
use crate::device::open_device;
use crate::io::show::show_bytes;
use mila_cpu::CpuOptions;

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    diagnosis: Diagnosis,
    /// The device that another command with the same options would use.
    device: Option<String>,
}

fn describe_library(library: &LibraryReport, lines: &mut Vec<(String, String)>) {
    let found = match library.version.as_ref().zip(library.path.as_ref()) {
        Some((version, path)) => format!("{version} at {}", path.display()),
        None => format!("not found; {}", library.advice.as_deref().unwrap_or_default()),
    };
    lines.push((library.name.into(), found));
    lines.extend(library.passed_over.iter().map(|file| (String::new(), format!("passed over {file}"))));
}

fn describe(gpu: &CardReport, lines: &mut Vec<(String, String)>) {
    let about = format!("{}, sm_{}, {}", gpu.name, gpu.architecture, show_bytes(gpu.memory_bytes));
    lines.push((gpu.device.clone(), about));
    for checks in gpu.checks.chunk_by(|a, b| a.dtype == b.dtype) {
        let passed = checks.iter().filter(|check| check.fault.is_none()).count();
        let verdict = format!("{passed} of {} fast kernels match their reference kernels", checks.len());
        lines.push((format!("  {}", checks[0].dtype), verdict));
        for check in checks {
            let Some(fault) = &check.fault else { continue };
            let size = check.head_size.map_or(String::new(), |size| format!(" at head size {size}"));
            lines.push((String::new(), format!("{}{size} is off: {fault}", check.kernel)));
        }
    }
    if let Some(problem) = &gpu.problem {
        lines.push(("  problem".into(), problem.clone()));
    }
}

pub(super) fn run(device: Option<&str>, cpu: CpuOptions, output: Output) -> Result<()> {
    let diagnosis = diagnose();
    let device = open_device(device, cpu);
    let report = Report { diagnosis, device: device.as_ref().ok().map(ToString::to_string) };
    output.result(&report, || {
        let Diagnosis { version, cores, instruction_sets, cuda } = &report.diagnosis;
        let mut lines = vec![
            ("mila".to_owned(), version.to_string()),
            ("cpu".to_owned(), format!("{cores} cores; {}", instruction_sets.join(", "))),
        ];
        for library in &cuda.libraries {
            describe_library(library, &mut lines);
        }
        let compiled =
            cuda.compiled_for.map(|architecture| format!("a kernel compiles for sm_{architecture}"));
        lines.extend(compiled.or(cuda.compile_problem.clone()).map(|text| ("compiler".into(), text)));
        if let Some(problem) = &cuda.problem {
            lines.push(("cuda".into(), problem.clone()));
        }
        for gpu in &cuda.cards {
            describe(gpu, &mut lines);
        }
        if let Some(device) = &report.device {
            lines.push(("will use".into(), device.clone()));
        }
        lines.iter().map(|(label, text)| format!("{label:13}{text}")).collect::<Vec<_>>().join("\n")
    })?;
    // A device that can't open is an error, once the report is printed.
    device?;
    Ok(())
}
