//! A map's steps as instructions on registers.

use mila_core::DType;
use mila_core::ops::{Action, Binary, Comparison, MapSpec, Unary, assign_registers};
use smallvec::{SmallVec, smallvec};

/// The most factors of a [`Function::Product`].
const MOST_FACTORS: usize = 3;
/// The most operands of an instruction.
pub const MOST_OPERANDS: usize = 2 * MOST_FACTORS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// The map's read at this index.
    Load(usize),
    /// The constant that is the map's step at this index.
    Constant(usize),
    /// Multiplies this many operands in order, and adds the product of any others, which are no more. Each step rounds as it would alone.
    Product(usize),
    Unary(Unary),
    Binary(Binary),
    Compare(Comparison),
    Choose,
    Cast(DType),
}

type Registers = SmallVec<[usize; MOST_OPERANDS]>;

pub struct Instruction {
    pub function: Function,
    pub is_on_integers: bool,
    /// The registers of its operands.
    pub from: Registers,
    pub to: usize,
}

impl Instruction {
    /// Whether it multiplies all its operands, and adds nothing.
    pub fn is_plain_product(&self) -> bool {
        self.function == Function::Product(self.from.len())
    }

    /// Whether it may leave its register's memory unused.
    pub fn only_points(&self) -> bool {
        matches!(self.function, Function::Load(_) | Function::Constant(_))
    }
}

/// The instructions of `map`, for lanes of f64 if it `is_wide`. Multiplications are folded into their only user, which
/// saves a trip through L1 each.
pub fn lower(map: &MapSpec, is_wide: bool) -> Vec<Instruction> {
    let mut uses = vec![0; map.steps.len()];
    for &operand in map.steps.iter().flat_map(|step| &step.operands) {
        uses[operand] += 1;
    }
    // Until the end, an operand is the index of an instruction, and a folded one is `None`.
    let mut program = Vec::<Option<Instruction>>::new();
    let mut result_of = Vec::<usize>::new();
    for (index, step) in map.steps.iter().enumerate() {
        let is_on_integers = map.is_on_integers(index);
        let mut from: Registers = step.operands.iter().map(|&operand| result_of[operand]).collect();
        // The factors of an operand, if it is a product of at most `room` that nothing else needs; else itself.
        let mut factors = |place: usize, room: usize| {
            let is_only_use = uses[step.operands[place]] == 1;
            let can_fold =
                |own: &mut Instruction| is_only_use && own.is_plain_product() && own.from.len() <= room;
            program[from[place]].take_if(can_fold).map_or(smallvec![from[place]], |product| product.from)
        };
        let longer_first = |[a, b]: [Registers; 2]| {
            let (first, second) = if a.len() < b.len() { (b, a) } else { (a, b) };
            (first.len(), first.into_iter().chain(second).collect())
        };
        let function = match step.action {
            Action::Load(read) => Function::Load(read),
            Action::Constant(_) => Function::Constant(index),
            Action::Binary(Binary::Mul) if !is_on_integers => {
                let first = factors(0, MOST_FACTORS - 1);
                let second = factors(1, MOST_FACTORS - first.len());
                (_, from) = longer_first([first, second]);
                Function::Product(from.len())
            }
            Action::Binary(Binary::Add) if !is_on_integers => {
                let count;
                (count, from) = longer_first([0, 1].map(|place| factors(place, MOST_FACTORS)));
                Function::Product(count)
            }
            Action::Binary(function) => Function::Binary(function),
            Action::Unary(function) => Function::Unary(function),
            Action::Compare(test) => Function::Compare(test),
            Action::Choose => Function::Choose,
            Action::Cast => Function::Cast(step.dtype),
        };
        program.push(Some(Instruction { function, is_on_integers, from, to: 0 }));
        if is_wide && step.dtype == DType::F32 && matches!(step.action, Action::Unary(_) | Action::Binary(_))
        {
            let from = smallvec![program.len() - 1];
            program.push(Some(Instruction {
                function: Function::Cast(DType::F32),
                is_on_integers,
                from,
                to: 0,
            }));
        }
        result_of.push(program.len() - 1);
    }
    with_registers(program)
}

fn with_registers(sparse: Vec<Option<Instruction>>) -> Vec<Instruction> {
    let mut program = Vec::<Instruction>::new();
    let mut places = Vec::new();
    for instruction in sparse {
        places.push(program.len());
        program.extend(
            instruction
                .map(|own| Instruction { from: own.from.iter().map(|&at| places[at]).collect(), ..own }),
        );
    }
    let registers =
        assign_registers(&Vec::from_iter(program.iter().map(|instruction| &instruction.from[..])));
    for (instruction, &register) in program.iter_mut().zip(&registers) {
        instruction.to = register;
        instruction.from.iter_mut().for_each(|operand| *operand = registers[*operand]);
    }
    program
}
