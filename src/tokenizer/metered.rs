//! Runs a chat template within limits. A template comes with a downloaded model, so it is untrusted code.
//!
//! minijinja counts instructions, but one instruction can double a string. So each that builds or reads a large value
//! is made to show its operands to the [`Budget`] first.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token, Vm, WhitespaceConfig};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::budget::{Budget, Cost};

const LONGEST_SOURCE: usize = 1 << 20;
/// The compiler recurses into an expression, so a long one would exhaust the stack.
const MOST_TOKENS_IN_A_TAG: usize = 2000;
/// The variable that holds the budget. No template can spell it.
const BUDGET: &str = "$budget";
/// The whitespace options that transformers sets.
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

self_cell::self_cell! {
    struct Compiled {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
}

/// A template that is ready to run.
pub(super) struct Metered(Compiled);

/// `source`, with a filter that changes nothing before each `*`. The compiler would otherwise work out
/// `'x' * 100000000` by itself, outside the budget.
fn without_constant_folding(source: &str) -> Result<String> {
    let mut changed = String::new();
    let mut copied = 0;
    let mut tag_tokens = 0;
    let mut follows_value = false;
    for token in machinery::tokenize(source, false, Default::default(), WHITESPACE) {
        let (token, span) = token?;
        tag_tokens =
            if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { tag_tokens + 1 };
        ensure!(
            tag_tokens <= MOST_TOKENS_IN_A_TAG,
            "a tag in line {} passes the limit of {MOST_TOKENS_IN_A_TAG} words and signs",
            span.start_line
        );
        if matches!(token, Token::Mul) && follows_value {
            changed += &source[copied..span.start_offset as usize];
            changed += "|default";
            copied = span.start_offset as usize;
        }
        follows_value = matches!(
            token,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::ParenClose | Token::BracketClose
        );
    }
    Ok(changed + &source[copied..])
}

/// How `instruction` is charged, and how many values it takes from the stack. That is `None` where the top of the
/// stack says how many.
fn cost_of(instruction: &Instruction<'_>, macros: &HashSet<&str>) -> Option<(Cost, Option<usize>)> {
    use Instruction::*;
    let counted = |count: Option<u16>| count.map(usize::from);
    Some(match *instruction {
        EmitRaw(text) => (Cost::Bytes(text.len()), Some(0)),
        Iterate(_) => (Cost::Bytes(0), Some(0)),
        Emit => (Cost::Copy, Some(1)),
        Add | StringConcat | In | Eq | Ne | Gt | Gte | Lt | Lte | CompareAndPreserve(_) => {
            (Cost::Copy, Some(2))
        }
        SetAttr(_) => (Cost::Store, Some(2)),
        Mul => (Cost::Repeat, Some(2)),
        GetItem => (Cost::Shallow, Some(2)),
        Slice => (Cost::Shallow, Some(4)),
        BuildList(count) => (Cost::Copy, count),
        BuildMap(pairs) => (Cost::Copy, Some(2 * pairs)),
        UnpackLists(count) => (Cost::Copy, Some(count)),
        CallFunction(name, count) if macros.contains(name) => (Cost::Shallow, counted(count)),
        CallFunction(_, count) | CallObject(count) => (Cost::Copy, counted(count)),
        ApplyFilter(name, count, _) => (Cost::of_filter(name), counted(count)),
        PerformTest(name, count, _) => (Cost::of_test(name), counted(count)),
        CallMethod(name, count) => (Cost::of_method(name), counted(count)),
        _ => return None,
    })
}

/// Replaces each costly instruction with a jump to a few after the program's end, which call the budget, do what it
/// did, and jump back. So every other jump keeps its target.
fn add_charges(program: &mut Instructions<'_>) {
    use Instruction::*;
    let original: Vec<_> = (0..).map_while(|index| program.get(index).cloned()).collect();
    let macros =
        original.iter().filter_map(|one| if let BuildMacro(name, ..) = one { Some(*name) } else { None });
    let macros: HashSet<&str> = macros.collect();
    program.add(Return);
    for (instruction, index) in original.into_iter().zip(0..) {
        let Some((cost, operands)) = cost_of(&instruction, &macros) else { continue };
        let mut detour =
            vec![BuildList(operands), LoadConst(Value::from_object(cost)), CallFunction(BUDGET, Some(2))];
        // The budget gives the operands back as a list, whose length `UnpackLists` puts on top of them.
        detour.push(UnpackLists(1));
        detour.extend(operands.map(|_| DiscardTop));
        detour.extend([instruction, Jump(index + 1)]);
        let start = program.len() as u32;
        let line = program.get_line(index).unwrap_or(0) as u16;
        for step in detour {
            program.add_with_line(step, line);
        }
        if let Some(replaced) = program.get_mut(index) {
            *replaced = Jump(start);
        }
    }
}

impl Metered {
    pub fn compile(name: &'static str, source: &str) -> Result<Self> {
        ensure!(source.len() <= LONGEST_SOURCE, "it is longer than the limit of 1 MiB");
        let compiled = Compiled::try_new(without_constant_folding(source)?, |source| -> Result<_, Error> {
            let mut generator = CodeGenerator::new(name, source);
            generator.compile_stmt(&machinery::parse(source, name, Default::default(), WHITESPACE)?);
            let (mut program, _blocks) = generator.finish();
            add_charges(&mut program);
            Ok(program)
        });
        Ok(Self(compiled?))
    }

    /// What the template writes. `environment` must count instructions, with `set_fuel`. Passing a limit is an
    /// [`OverLimit`](super::budget::OverLimit).
    pub fn render(&self, environment: &Environment<'_>, variables: serde_json::Value) -> Result<String> {
        let budget = Arc::new(Budget::for_input(&variables));
        let charge = Value::from_dyn_object(budget.clone());
        let root = minijinja::value::merge_maps([
            Value::from_serialize(variables),
            Value::from_iter([(BUDGET, charge)]),
        ]);
        let mut text = String::new();
        let no_blocks = BTreeMap::new();
        let mut out = machinery::make_string_output(&mut text);
        let outcome = Vm::new(environment).eval(
            self.0.borrow_dependent(),
            root,
            &no_blocks,
            &mut out,
            AutoEscape::None,
        );
        // An exceeded limit is reported first, as it is the cause of the template's own error.
        budget.expect_kept(text.len())?;
        outcome?;
        Ok(text)
    }
}
