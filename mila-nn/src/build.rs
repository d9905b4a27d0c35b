//! The cold phase.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Math, Op, Spec};
use mila_core::quantize::{Format, Integers, Rounding};
use mila_core::{CacheLayout, DType, Device, KvCache, Mode, Shape, Slot, Tensor};

use crate::pass::Pass;
use crate::{Formats, Listing, Module, Parameter, fresh_seed};

/// What to build for. A bare shape converts to a build for training.
#[derive(Clone, Debug)]
pub struct Build {
    input: Shape,
    mode: Mode,
    device: Option<Device>,
    dtype: Option<DType>,
    seed: Option<u64>,
    recompute: bool,
    poison: bool,
}

impl Build {
    /// For `forward` and `backward` on inputs up to this shape.
    pub fn training(input: impl Into<Shape>) -> Self {
        Self {
            input: input.into(),
            mode: Mode::Training,
            device: None,
            dtype: None,
            seed: None,
            recompute: false,
            poison: false,
        }
    }

    /// For `forward` and `decode` on inputs up to this shape.
    pub fn evaluation(input: impl Into<Shape>) -> Self {
        Self { mode: Mode::Evaluation, ..Self::training(input) }
    }

    /// Runs on `device` rather than on that of the module's first tensor.
    pub fn on(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    /// Computes in `dtype` rather than in what the device uses beside the module's weights.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Seeds dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether each [`Block`](crate::Block) saves nothing, and runs `forward` again within `backward`. That trades
    /// time for memory and changes no bit, provided that a layer of your own gives the same when it runs again.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Fills each workspace slot with NaN before it is written, so that a stale read shows. For tests.
    pub fn poisoned(self) -> Self {
        Self { poison: true, ..self }
    }

    pub(crate) fn run(self, module: &mut (impl Module + ?Sized), storage: bool) -> Result<Plan> {
        let tree = Listing::of(module);
        let first = tree.entries.iter().map(|entry| entry.slot.spec()).find(|spec| spec.dtype.is_float());
        let device =
            self.device.or(first.as_ref().map(|spec| spec.device.clone())).or(tree.default_device.cloned());
        let device =
            device.context("the module has no tensors to take a device from; name one with `Build::on`")?;
        let dtype = self
            .dtype
            .unwrap_or_else(|| device.backend().arithmetic(first.map_or(DType::F32, |spec| spec.dtype)));
        if storage {
            prepare_slots(&tree, &device, self.mode)?;
        }
        let mut planner = Planner {
            workspace: Workspace::new(&device, dtype, self.mode, storage),
            cache: CacheLayout::new(&device, dtype),
            pass: Pass::new(self.seed.unwrap_or_else(fresh_seed)),
            recompute: self.recompute && self.mode == Mode::Training,
            path: String::new(),
        };
        let output = module.plan(self.input, &mut planner).map_err(|error| match planner.path.as_str() {
            "" => error,
            path => error.context(format!("can't build `{path}`")),
        })?;
        let Planner { workspace, cache, pass, .. } = planner;
        Ok(Plan { output, dtype, device, workspace_bytes: workspace.finish(self.poison)?, cache, pass })
    }
}

/// Refuses slots that can't serve this build, and makes the gradients that training needs.
fn prepare_slots(tree: &Listing<'_>, device: &Device, mode: Mode) -> Result<()> {
    for entry in &tree.entries {
        let (name, there) = (&entry.name, entry.slot.spec().device);
        ensure!(
            entry.slot.is_bound(),
            "`{name}` is unbound; call `init_weights` or `load_state_dict` before `build`"
        );
        ensure!(
            there.shares_memory_with(device),
            "`{name}` is on {there}, not on {device}; move the module with `to`"
        );
    }
    for entry in tree.trainable().filter(|_| mode == Mode::Training) {
        let (name, spec) = (&entry.name, entry.slot.spec());
        let trainable = matches!(spec.dtype, DType::F32 | DType::F64);
        ensure!(
            trainable,
            "`{name}` is {}, which can't be trained; call `to(DType::F32)`, freeze it, or build for evaluation",
            spec.dtype
        );
        if entry.slot.grad().is_none() {
            entry.slot.set_grad(Some(Tensor::zeros(spec.shape, spec.dtype, &spec.device)?));
        }
    }
    Ok(())
}

impl From<Shape> for Build {
    fn from(input: Shape) -> Self {
        Self::training(input)
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Build {
    fn from(input: [usize; RANK]) -> Self {
        Self::training(input)
    }
}

/// What a build came to.
#[non_exhaustive]
pub struct Plan {
    /// The shape of the largest output.
    pub output: Shape,
    /// The type of inputs, outputs and their gradients.
    pub dtype: DType,
    /// Where they must be.
    pub device: Device,
    /// The memory of all activations, scratch and tables.
    pub workspace_bytes: usize,
    cache: CacheLayout,
    pub(crate) pass: Pass,
}

impl Plan {
    /// A tensor with room for any output.
    pub fn new_output(&self) -> Result<Tensor> {
        Tensor::zeros(self.output, self.dtype, &self.device)
    }

    /// An empty cache to decode with. It stays valid when the module is built again.
    pub fn new_cache(&self) -> Result<KvCache> {
        KvCache::new(&self.cache)
    }

    /// Like [`new_cache`](Self::new_cache), with keys and values held as `dtype` rather than as activations are.
    pub fn new_cache_as(&self, dtype: DType) -> Result<KvCache> {
        KvCache::new(&self.cache.stored_as(dtype)?)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} {} on {}, {} bytes)", self.dtype, self.output, self.device, self.workspace_bytes)
    }
}

/// What [`Module::plan`] reserves memory and plans children with.
pub struct Planner {
    pub(crate) workspace: Workspace,
    pub(crate) cache: CacheLayout,
    pub(crate) pass: Pass,
    pub(crate) recompute: bool,
    /// The module being planned. An error leaves it at the one that failed.
    pub(crate) path: String,
}

impl Planner {
    /// Where the module will run.
    pub fn device(&self) -> &Device {
        self.workspace.device()
    }

    /// The type of activations.
    pub fn dtype(&self) -> DType {
        self.workspace.dtype()
    }

    /// What is being built for.
    pub fn mode(&self) -> Mode {
        self.workspace.mode()
    }

    /// Activations that `forward` writes and `backward` reads.
    pub fn saved(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.saved(self.dtype(), shape)
    }

    /// Activations that last for one call of this module.
    pub fn scratch(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.scratch(self.dtype(), shape)
    }

    /// Scratch that only `backward` uses, and that an evaluation build leaves out.
    pub fn backward_scratch(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.backward_scratch(self.dtype(), shape)
    }

    /// Plans a child for `input` and gives its output's shape. Children share their scratch with each other.
    pub fn child(&mut self, name: &str, child: &mut dyn Module, input: Shape) -> Result<Shape> {
        let own = self.path.len();
        self.path.extend([if own == 0 { "" } else { "." }, name]);
        self.workspace.enter();
        let output = child.plan(input, self);
        self.workspace.leave();
        output.inspect(|_| self.path.truncate(own))
    }

    /// How products with `weight` are done, or why the profile can't be served here.
    pub(crate) fn math(&self, weight: &Parameter) -> Result<Math> {
        let (Formats { forward_math, backward_math, .. }, device, dtype) =
            (weight.formats(), self.device(), self.dtype());
        let training = self.mode() == Mode::Training;
        let serve = |slot: &str, format: Option<Format>| match format {
            Some(Format::Integer(integers)) => {
                let (bits, stored) = (integers.bits(), weight.spec().dtype);
                ensure!(
                    device.backend().has_integer_math(),
                    "`{slot}` is int{bits}, and only the CPU has integer math; use `--device cpu`, or clear the slot, as `--weights` does"
                );
                let quantized = weight.storage().and_then(Format::integers).is_some();
                ensure!(
                    quantized || stored == dtype,
                    "`{slot}` is int{bits}, which needs weights in {dtype} or in integers, not {stored}"
                );
                // Inference must not depend on a row's place in its batch.
                (if training { Ok(integers) } else { Integers::new(bits, Rounding::Nearest) }).map(Some)
            }
            // Inference may be more exact than the slot, as validation is beside mixed precision.
            Some(Format::Float(wanted))
                if wanted != dtype && (training || wanted.bytes() >= dtype.bytes()) =>
            {
                bail!(
                    "`{slot}` is {wanted}, but this build computes in {dtype} on {device}; change the slot, or `train.precision` on a card"
                )
            }
            _ => Ok(None),
        };
        let forward = serve("forward_math", forward_math)?;
        let backward = serve("backward_math", backward_math.filter(|_| training))?;
        Ok(Math { forward, backward, unpacks: training && weight.trains_packed() })
    }

    pub(crate) fn operation<S: Spec>(&mut self, op: &mut Op<S>, input: Shape) -> Result<Shape> {
        op.build(input, &mut self.workspace)
    }
}
