//! `build`, the cold phase: its options, and the plan that it gives.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use mila_core::backend::Workspace;
use mila_core::custom::catch;
use mila_core::quantize::Integers;
use mila_core::{CacheLayout, DType, Device, KvCache, Mode, Shape, Tensor};

use crate::capture::Captures;
use crate::model::TeacherHead;
use crate::pass::Pass;
use crate::{Listing, Model, Module, Planner, fresh_seed};

/// What to build for. A bare shape converts to a build for training.
#[derive(Clone, Debug)]
pub struct Build {
    input: Shape,
    mode: Mode,
    device: Option<Device>,
    dtype: Option<DType>,
    default_math: Option<Integers>,
    seed: Option<u64>,
    dropout_position: Option<Arc<AtomicU64>>,
    drops: bool,
    recompute: bool,
    poison: bool,
    capture: Vec<String>,
    teacher: Option<TeacherHead>,
}

impl Build {
    /// The [position](Self::dropout_position) of a trainer that is not in a step. Dropout then drops nothing.
    #[doc(hidden)]
    pub const NOT_IN_A_STEP: u64 = u64::MAX;

    /// For `forward` and `backward` on inputs up to this shape.
    pub fn training(input: impl Into<Shape>) -> Self {
        Self {
            input: input.into(),
            mode: Mode::Training,
            device: None,
            dtype: None,
            default_math: None,
            seed: None,
            dropout_position: None,
            drops: true,
            recompute: false,
            poison: false,
            capture: Vec::new(),
            teacher: None,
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

    /// In training, rounds the operands of large matmuls to these integers, unless the profile gives their math.
    #[doc(hidden)]
    pub fn default_math(self, default_math: Option<Integers>) -> Self {
        Self { default_math, ..self }
    }

    /// The same build for inputs up to another shape.
    #[doc(hidden)]
    pub fn with_input(self, input: impl Into<Shape>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Has dropout read the number, within the run, of each batch's first sequence from a trainer's `position`.
    #[doc(hidden)]
    pub fn dropout_position(self, position: Arc<AtomicU64>) -> Self {
        Self { dropout_position: Some(position), ..self }
    }

    /// Seeds dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Has each [`Dropout`](crate::Dropout) keep all its elements, even in training.
    pub fn without_dropout(self) -> Self {
        Self { drops: false, ..self }
    }

    /// Activation checkpointing: each [`Block`](crate::Block) saves nothing, and runs `forward` again within `backward`.
    /// That trades time for memory. It changes no bit, provided that a layer of your own gives the same result when it
    /// runs again.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Keeps a copy of each activation that a pattern matches, and of its gradient, for the [`Plan`] to give.
    /// A module's dotted name stands for its output, `NAME.input` for its input, and `*` for any text.
    ///
    /// ```
    /// use mila::nn::{Mlp, MlpConfig};
    /// use mila::prelude::*;
    ///
    /// let device = mila::default_device()?;
    /// let mut mlp = Mlp::new(MlpConfig::new(8, 24), &device)?;
    /// let plan = mlp.build(Build::evaluation([2, 8]).capture(["down.input"]))?;
    /// mlp.forward(&Tensor::zeros([2, 8], DType::F32, &device)?, &mut plan.new_output()?)?;
    /// assert_eq!(*plan.activation("down.input")?.shape(), [2, 24]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn capture(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.capture.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Gives a [`Model`] room to compare its logits with those of `teacher`, as [`Teaching`](crate::Teaching) asks.
    pub fn against(self, teacher: &Model) -> Self {
        Self { teacher: Some(TeacherHead::of(teacher)), ..self }
    }

    /// Fills each workspace buffer with NaN before it is written, so that a stale read shows. For tests.
    pub fn poisoned(self) -> Self {
        Self { poison: true, ..self }
    }

    /// Plans `module`. Without `storage` it only estimates, and allocates nothing.
    pub(crate) fn run(self, module: &mut (impl Module + ?Sized), storage: bool) -> Result<Plan> {
        let tree = Listing::of(module);
        let first =
            tree.entries.iter().map(|entry| entry.parameter.spec()).find(|spec| spec.dtype.is_float());
        let device = self
            .device
            .clone()
            .or(first.as_ref().map(|spec| spec.device.clone()))
            .or(tree.default_device.cloned());
        let device =
            device.context("the module has no tensors to take a device from; name one with `Build::on`")?;
        let dtype = self
            .dtype
            .unwrap_or_else(|| device.backend().arithmetic(first.map_or(DType::F32, |spec| spec.dtype)));
        if storage {
            prepare_parameters(&tree, &device, self.mode)?;
            if !device.backend().is_host() {
                // An estimate tells a GPU all the kernels that are to come, so that it compiles them side by side.
                self.clone().run(module, false)?;
            }
        }
        let mut planner = Planner {
            workspace: Workspace::new(&device, dtype, self.mode, storage),
            cache: CacheLayout::new(&device, dtype),
            pass: Pass::new(self.seed.unwrap_or_else(fresh_seed)),
            drops: self.drops,
            recompute: self.recompute && self.mode == Mode::Training,
            default_math: self
                .default_math
                .filter(|_| self.mode == Mode::Training && device.backend().has_integer_math()),
            captures: Captures::new(self.capture),
            teacher: self.teacher,
            is_causal: false,
            has_hand_written: false,
            path: String::new(),
        };
        planner.pass.context().position_in_run = self.dropout_position;
        let output = catch(|| module.plan(self.input, &mut planner));
        let output = output.map_err(|error| match planner.path.as_str() {
            "" => error,
            path => error.context(format!("can't build `{path}`")),
        })?;
        let Planner { workspace, cache, pass, captures, has_hand_written, .. } = planner;
        captures.check()?;
        let workspace_bytes = workspace.finish(self.poison)?;
        Ok(Plan { output, dtype, device, workspace_bytes, cache, pass, captures, has_hand_written })
    }
}

/// Refuses parameters and buffers that can't serve this build, and makes the gradients that training needs.
fn prepare_parameters(tree: &Listing<'_>, device: &Device, mode: Mode) -> Result<()> {
    for entry in &tree.entries {
        let name = &entry.name;
        let there = entry.parameter.spec().device;
        ensure!(
            entry.parameter.is_bound(),
            "`{name}` is unbound; call `init_weights` or `load_state_dict` before `build`"
        );
        ensure!(
            there.shares_memory_with(device),
            "`{name}` is on {there}, not on {device}; move the module with `to`"
        );
    }
    for entry in tree.trainable().filter(|_| mode == Mode::Training) {
        let name = &entry.name;
        let spec = entry.parameter.spec();
        let trainable = matches!(spec.dtype, DType::F32 | DType::F64);
        ensure!(
            trainable,
            "`{name}` is {}, which can't be trained; call `to(DType::F32)`, freeze it, or build for evaluation",
            spec.dtype
        );
        if entry.parameter.grad().is_none() {
            entry.parameter.set_grad(Some(Tensor::zeros(spec.shape, spec.dtype, &spec.device)?));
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

/// The result of a build: the output's shape, the memory taken, and any captured activations.
#[non_exhaustive]
pub struct Plan {
    /// The shape of the largest output.
    pub output: Shape,
    /// The type of inputs, outputs and their gradients.
    pub dtype: DType,
    /// The device that inputs and outputs must be on.
    pub device: Device,
    /// The memory of all activations, scratch and tables.
    pub workspace_bytes: usize,
    cache: CacheLayout,
    pub(crate) pass: Pass,
    captures: Captures,
    pub(crate) has_hand_written: bool,
}

impl Plan {
    /// Whether the module has a layer that a user wrote by hand, whose kernels may know only some types.
    #[doc(hidden)]
    pub fn has_hand_written(&self) -> bool {
        self.has_hand_written
    }

    /// A tensor that is large enough for any output.
    pub fn new_output(&self) -> Result<Tensor> {
        Tensor::zeros(self.output, self.dtype, &self.device)
    }

    /// An empty KV cache to decode with. It stays valid when the module is built again.
    pub fn new_cache(&self) -> Result<KvCache> {
        KvCache::new(&self.cache)
    }

    /// Like [`new_cache`](Self::new_cache), with keys and values held as `dtype` rather than as activations are.
    pub fn new_cache_as(&self, dtype: DType) -> Result<KvCache> {
        KvCache::new(&self.cache.stored_as(dtype)?)
    }

    /// The names of what the build [captures](Build::capture), in the order of a forward pass.
    pub fn captured(&self) -> impl Iterator<Item = &str> {
        self.captures.names()
    }

    /// A captured activation, as the latest pass computed it.
    pub fn activation(&self, name: &str) -> Result<Tensor> {
        self.captures.activation(name)
    }

    /// A captured activation's gradient, as the latest backward pass computed it.
    pub fn gradient(&self, name: &str) -> Result<Tensor> {
        self.captures.gradient(name)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} {} on {}, {} bytes)", self.dtype, self.output, self.device, self.workspace_bytes)
    }
}
