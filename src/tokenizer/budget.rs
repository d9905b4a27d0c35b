//! Limits on the work and the output of one rendering of a chat template. Both grow with the size of the input.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use minijinja::value::{Object, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

/// A limit: a fixed part, and parts for each value and each byte of text among a template's variables.
struct Allowance {
    fixed: usize,
    per_value: usize,
    per_byte: usize,
}

/// A step is one instruction, one value that is visited, or some bytes that are read.
const STEPS: Allowance = Allowance { fixed: 10_000_000, per_value: 1000, per_byte: 4 };
/// The limit on the bytes of the output, and of any intermediate value.
const BYTES: Allowance = Allowance { fixed: 1 << 20, per_value: 256, per_byte: 8 };
const DEEPEST: usize = 150;
/// What a value counts as, beside its text.
const VALUE_BYTES: usize = 16;
const COPIED_PER_STEP: usize = 32;
const PARSED_PER_STEP: usize = 8;

/// The error of a template that has exceeded a limit.
#[derive(Clone, Copy, Debug)]
pub(super) enum OverLimit {
    Steps(usize),
    Bytes(usize),
    Depth,
}

impl fmt::Display for OverLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the model's chat template passes the limit of ")?;
        match self {
            Self::Steps(most) => write!(f, "{most} steps of work for these messages"),
            Self::Bytes(most) => write!(f, "{most} bytes of text for these messages"),
            Self::Depth => write!(f, "{DEEPEST} levels of nested values"),
        }?;
        f.write_str(
            "; shorten the chat if it is long, or put another chat_template.jinja in the model's folder",
        )
    }
}

impl std::error::Error for OverLimit {}

/// How an instruction's work and result follow from its operands.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cost {
    /// The instruction has no operands, and writes this many bytes.
    Bytes(usize),
    /// The instruction reads no item of a list or a map.
    Shallow,
    /// The instruction copies or compares its operands.
    Copy,
    /// The instruction stores its first operand in the second, a namespace.
    Store,
    /// The instruction reads its operands a character at a time.
    Parse,
    /// This variant and those after it can produce far more than they are given.
    Repeat,
    Replace,
    /// The operand at this index is what the others are put between.
    Join(usize),
    Indent,
    Pad,
    Format,
    Map,
}

impl Object for Cost {}

impl Cost {
    pub fn of_filter(name: &str) -> Self {
        match name {
            "length" | "count" | "first" | "last" | "default" | "d" => Self::Shallow,
            "replace" => Self::Replace,
            "join" | "tojson" => Self::Join(0),
            "indent" => Self::Indent,
            "batch" | "slice" => Self::Pad,
            "format" => Self::Format,
            "map" => Self::Map,
            _ => Self::Parse,
        }
    }

    pub fn of_method(name: &str) -> Self {
        match name {
            "get" | "items" | "keys" | "values" => Self::Shallow,
            "replace" => Self::Replace,
            "join" => Self::Join(1),
            "format" => Self::Format,
            _ => Self::Parse,
        }
    }

    pub fn of_test(name: &str) -> Self {
        match name {
            "defined" | "undefined" | "none" | "string" | "mapping" | "sequence" | "iterable" => {
                Self::Shallow
            }
            _ => Self::Copy,
        }
    }

    /// An estimate from above of the bytes that the result has beyond those of `operands`, which have `sizes`.
    fn growth(self, operands: &[Value], sizes: &[Size]) -> usize {
        let text = |index: usize| operands.get(index).map(Value::to_string).unwrap_or_default();
        let size = |index: usize| sizes.get(index).copied().unwrap_or_default();
        let others = |index: usize| sizes.iter().map(|size| size.bytes).sum::<usize>() - size(index).bytes;
        let number = sizes.iter().skip(1).map(|size| size.largest).max().unwrap_or(0);
        match self {
            Self::Bytes(count) => count,
            Self::Shallow | Self::Copy | Self::Store | Self::Parse => 0,
            Self::Repeat if operands.iter().all(Value::is_number) => 0,
            Self::Repeat => {
                let (repeated, times) = if operands[0].is_number() { (1, 0) } else { (0, 1) };
                let bytes = size(repeated).total().saturating_sub(VALUE_BYTES);
                bytes.saturating_mul(size(times).largest)
            }
            Self::Replace => text(0).matches(&text(1)).count().saturating_mul(size(2).total()),
            Self::Join(index) => {
                let characters = operands.get(index).and_then(Value::as_str).map_or(0, str::len);
                (size(index).values + characters).saturating_mul(others(index))
            }
            Self::Indent => (text(0).lines().count() + 1).saturating_mul(number),
            Self::Pad => number.saturating_mul(VALUE_BYTES),
            Self::Format => {
                let format = text(0);
                let widths =
                    format.split(|sign: char| !sign.is_ascii_digit()).filter_map(|run| run.parse().ok());
                let widest = widths.max().unwrap_or(0usize).saturating_add(others(0));
                format.matches(['%', '{']).count().saturating_mul(widest)
            }
            Self::Map => match Self::of_filter(&text(1)) {
                Self::Shallow | Self::Parse => 0,
                _ => size(0).total().saturating_mul(others(0).saturating_sub(size(1).bytes).max(number)),
            },
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    /// The total length of all strings.
    bytes: usize,
    /// The largest whole number.
    largest: usize,
}

impl Size {
    fn total(self) -> usize {
        self.bytes + VALUE_BYTES * self.values
    }

    fn of_input(input: &serde_json::Value) -> Self {
        use serde_json::Value::{Array, Object, String};
        let mut size = Self::default();
        let mut waiting = vec![input];
        while let Some(value) = waiting.pop() {
            size.values += 1;
            match value {
                String(text) => size.bytes += text.len(),
                Array(items) => waiting.extend(items),
                Object(entries) => {
                    size.bytes += entries.keys().map(|key| key.len()).sum::<usize>();
                    waiting.extend(entries.values());
                }
                _ => {}
            }
        }
        size
    }
}

/// Tracks the limits of one rendering. The template calls it with an instruction's operands and [`Cost`], and gets
/// the operands back.
#[derive(Debug)]
pub(super) struct Budget {
    most_steps: usize,
    most_bytes: usize,
    /// The steps beyond the instructions, which minijinja counts.
    steps: AtomicUsize,
    passed: OnceLock<OverLimit>,
}

impl Budget {
    pub fn for_input(variables: &serde_json::Value) -> Self {
        let Size { values, bytes, .. } = Size::of_input(variables);
        let limit =
            |allowed: Allowance| allowed.fixed + allowed.per_value * values + allowed.per_byte * bytes;
        Self { most_steps: limit(STEPS), most_bytes: limit(BYTES), steps: 0.into(), passed: OnceLock::new() }
    }

    /// Fails if the template, which has written `bytes`, passed a limit.
    pub fn expect_kept(&self, bytes: usize) -> Result<(), OverLimit> {
        if let Some(&passed) = self.passed.get() {
            return Err(passed);
        }
        self.expect_room(bytes)
    }

    fn expect_room(&self, bytes: usize) -> Result<(), OverLimit> {
        if bytes <= self.most_bytes { Ok(()) } else { Err(OverLimit::Bytes(self.most_bytes)) }
    }

    /// Adds `value` to `size`, with what it holds to `depth` levels, and stops as soon as that is too much.
    fn measure(&self, value: &Value, depth: usize, size: &mut Size) -> Result<(), OverLimit> {
        size.values += 1;
        size.bytes += value.as_str().map_or(0, str::len);
        size.largest = size.largest.max(value.as_usize().unwrap_or(0));
        self.expect_room(size.total())?;
        if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            return Ok(());
        }
        let depth = depth.checked_sub(1).ok_or(OverLimit::Depth)?;
        for item in value.try_iter().into_iter().flatten() {
            self.measure(&item, depth, size)?;
            if value.kind() == ValueKind::Map {
                self.measure(&value.get_item(&item).unwrap_or_default(), depth, size)?;
            }
        }
        Ok(())
    }

    fn charge(&self, cost: Cost, operands: &[Value], instructions: usize) -> Result<(), OverLimit> {
        let mut sizes = vec![Size::default(); operands.len()];
        for (operand, size) in operands.iter().zip(&mut sizes) {
            match (cost, operand.kind()) {
                (Cost::Shallow, ValueKind::Seq | ValueKind::Map) => {}
                (Cost::Shallow, ValueKind::Iterable) if operand.len().is_some() => {
                    size.bytes = VALUE_BYTES * operand.len().unwrap_or(0);
                }
                _ => self.measure(operand, DEEPEST, size)?,
            }
        }
        let growth = cost.growth(operands, &sizes);
        let bytes = sizes.iter().map(|size| size.bytes).sum::<usize>().saturating_add(growth);
        self.expect_room(bytes)?;
        let per_step = if matches!(cost, Cost::Bytes(_) | Cost::Shallow | Cost::Copy | Cost::Store) {
            COPIED_PER_STEP
        } else {
            PARSED_PER_STEP
        };
        let steps = sizes.iter().map(|size| size.values).sum::<usize>() + bytes / per_step;
        let all_steps = instructions + steps + self.steps.fetch_add(steps, Relaxed);
        if all_steps <= self.most_steps { Ok(()) } else { Err(OverLimit::Steps(self.most_steps)) }
    }
}

/// A copy of `value` in plain lists and maps. If a namespace could hold another, or a macro, a loop could chain them to
/// any depth without showing the chain.
fn snapshot(value: &Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    let entry = |key: Value| (snapshot(&key), snapshot(&value.get_item(&key).unwrap_or_default()));
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => items().map(|item| snapshot(&item)).collect(),
        ValueKind::Map => items().map(entry).collect(),
        ValueKind::Plain => value.to_string().into(),
        _ => value.clone(),
    }
}

impl Object for Budget {
    fn call(self: &Arc<Self>, state: &State<'_, '_>, arguments: &[Value]) -> Result<Value, Error> {
        let stop = || Error::from(ErrorKind::OutOfFuel);
        let [list, cost] = arguments else { return Err(stop()) };
        let operands = list.downcast_object_ref::<Vec<Value>>().ok_or_else(stop)?;
        let cost = cost.downcast_object_ref::<Cost>().ok_or_else(stop)?;
        let (instructions, _) = state.fuel_levels().ok_or_else(stop)?;
        let charged = if matches!(cost, Cost::Store) { &operands[..1] } else { operands };
        if let Err(passed) = self.charge(*cost, charged, instructions as usize) {
            self.passed.get_or_init(|| passed);
            return Err(stop());
        }
        if let (Cost::Store, [value, namespace]) = (cost, &operands[..]) {
            return Ok(vec![snapshot(value), namespace.clone()].into());
        }
        let is_lazy = |operand: &Value| operand.kind() == ValueKind::Iterable;
        if !operands.iter().any(is_lazy) {
            return Ok(list.clone());
        }
        // A slice of a slice of a slice would otherwise hold them all, to any depth.
        let as_list = |operand: &Value| {
            if is_lazy(operand) { Ok(operand.try_iter()?.collect()) } else { Ok(operand.clone()) }
        };
        operands.iter().map(as_list).collect()
    }
}
