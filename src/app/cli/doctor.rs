//! `mila doctor`

use anyhow::Result;
use serde::Serialize;

use super::output::Output;
use crate::app::doctor::{CardReport, Diagnosis, diagnose};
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

fn describe(gpu: &CardReport, lines: &mut Vec<(String, String)>) {
    let about = format!("{}, sm_{}, {}", gpu.name, gpu.architecture, show_bytes(gpu.memory_bytes));
    lines.push((gpu.device.clone(), about));
    for checks in gpu.checks.chunk_by(|a, b| a.dtype == b.dtype) {
        let passed = checks.iter().filter(|check| check.fault.is_none()).count();
        let verdict = format!("{passed} of {} fast kernels match their reference kernels", checks.len());
        lines.push((format!("  {}", checks[0].dtype), verdict));
        let faults = checks.iter().filter_map(|check| Some((&check.kernel, check.fault.as_ref()?)));
        lines.extend(faults.map(|(kernel, fault)| (String::new(), format!("{kernel} is off: {fault}"))));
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
        let found = |version: &Option<String>| version.clone().unwrap_or("not found".into());
        let mut lines = Vec::from(
            [
                ("mila", version.to_string()),
                ("cpu", format!("{cores} cores; {}", instruction_sets.join(", "))),
                ("CUDA driver", found(&cuda.driver)),
                ("NVRTC", found(&cuda.nvrtc)),
                ("cuBLAS", found(&cuda.cublas)),
            ]
            .map(|(label, text)| (label.to_owned(), text)),
        );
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
