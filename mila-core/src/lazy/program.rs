//! Turning a group of elementwise steps into a map's program.

use std::collections::HashMap;

use super::Kind;
use super::elementwise::widest;
use super::schedule::Schedule;
use crate::DType;
use crate::ops::{Action, Instruction, MapSpec, Strided};

/// One map, and the entry behind each of its reads.
pub(super) struct Pass {
    pub spec: MapSpec,
    pub reads: Vec<usize>,
}

/// A step before it has registers: its operands are earlier steps.
struct Step {
    action: Action,
    dtype: DType,
    operands: Vec<usize>,
}

struct Writer<'a> {
    schedule: &'a Schedule,
    steps: Vec<Step>,
    /// The step that gives each fused entry.
    results: HashMap<usize, usize>,
    reads: Vec<(usize, Strided)>,
}

impl Pass {
    /// A pass that computes the `fused` entries, which are listed in reverse order, and writes `result` to `write`.
    pub fn new(schedule: &Schedule, fused: &[usize], result: usize, write: Strided) -> Self {
        let mut writer = Writer { schedule, steps: Vec::new(), results: HashMap::new(), reads: Vec::new() };
        for &entry in fused.iter().rev() {
            writer.fuse(entry);
        }
        writer.operand(result);
        let (reads, views) = writer.reads.into_iter().unzip();
        Self { spec: MapSpec { program: with_registers(&writer.steps), reads: views, write }, reads }
    }

    /// Whether the program is a single load, and so only copies its input.
    pub fn only_copies(&self) -> bool {
        matches!(self.spec.program[..], [Instruction { action: Action::Load(_), .. }])
    }
}

impl Writer<'_> {
    fn push(&mut self, action: Action, dtype: DType, operands: Vec<usize>) -> usize {
        self.steps.push(Step { action, dtype, operands });
        self.steps.len() - 1
    }

    /// What is not fused is read again for each use, so that it holds no register in between.
    fn operand(&mut self, index: usize) -> usize {
        let entry = &self.schedule.0[index];
        match (self.results.get(&index), &entry.kind) {
            (Some(&step), _) => step,
            (None, Some(Kind::Elementwise(constant @ Action::Constant(_)))) => {
                self.push(*constant, entry.node.dtype, Vec::new())
            }
            (None, _) => {
                self.reads.push(self.schedule.source(index));
                self.push(Action::Load(self.reads.len() - 1), entry.node.dtype, Vec::new())
            }
        }
    }

    fn fuse(&mut self, index: usize) {
        let entries = &self.schedule.0;
        let entry = &self.schedule.0[index];
        let from = entries[entry.inputs[0]].node.dtype;
        let to = entry.node.dtype;
        let step = match entry.kind {
            Some(Kind::Elementwise(action))
                if action != Action::Cast || ![from, widest(&[from])].contains(&to) =>
            {
                let operands = entry.inputs.iter().map(|&input| self.operand(input)).collect();
                self.push(action, to, operands)
            }
            // An assignment, or a cast that changes no register.
            _ => self.operand(entry.inputs[0]),
        };
        self.results.insert(index, step);
    }
}

/// Gives each step the lowest register that no later step reads.
fn with_registers(steps: &[Step]) -> Vec<Instruction> {
    let mut last_use = vec![usize::MAX; steps.len()];
    for (index, step) in steps.iter().enumerate() {
        for &operand in &step.operands {
            last_use[operand] = index;
        }
    }
    let mut program = Vec::<Instruction>::new();
    let mut busy_until = Vec::new();
    for (index, &Step { action, dtype, ref operands }) in steps.iter().enumerate() {
        let to = busy_until.iter().position(|&until| until < index).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(to + 1), 0);
        busy_until[to] = last_use[index];
        let from = std::array::from_fn(|place| operands.get(place).map_or(0, |&step| program[step].to));
        let operand = widest(&[operands.last().map_or(dtype, |&step| steps[step].dtype)]);
        program.push(Instruction { action, operand, dtype, from, to: to as u8 });
    }
    program
}
