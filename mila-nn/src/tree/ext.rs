//! What can be done with any module.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mila_core::{Element, OperationInfo};

use super::module::Entry;
use super::{
    CastTarget, InitSpec, Listing, LoadOptions, Module, Parameter, ParameterSpec, QuantizationProfile, Role,
    Source, StateDict, memory, slices,
};
use crate::pattern::{covers, suggestion};
use crate::{Build, LoraConfig, Plan, lora};

/// How far a listing goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// Only what the module holds itself.
    Own,
    /// Everything below it too.
    All,
}

fn is_parameter(entry: &Entry<'_>) -> bool {
    entry.role == Role::Parameter
}

/// The parameters or buffers for which `wanted` holds, under their first names.
fn list(
    module: &(impl Module + ?Sized),
    depth: Depth,
    wanted: fn(&Entry<'_>) -> bool,
) -> Vec<(String, Parameter)> {
    let tree = Listing::down_to(module, if depth == Depth::Own { 0 } else { usize::MAX });
    tree.entries.into_iter().filter(wanted).map(|entry| (entry.name, entry.parameter.clone())).collect()
}

fn find(module: &(impl Module + ?Sized), name: &str, wants_parameter: bool) -> Result<Parameter> {
    let tree = Listing::of(module);
    let candidates = || tree.entries.iter().filter(|entry| is_parameter(entry) == wants_parameter);
    let found = candidates().find(|entry| entry.names().any(|known| known == name));
    let role = if wants_parameter { "parameter" } else { "buffer" };
    found.map(|entry| entry.parameter.clone()).with_context(|| {
        format!("no {role} is named `{name}`{}", suggestion(name, candidates().map(|entry| &*entry.name)))
    })
}

/// Runs `action` on each parameter and buffer, naming the one that fails.
fn for_each_tensor<T>(tree: &Listing<'_>, action: impl Fn(&Parameter) -> Result<T>) -> Result<()> {
    for entry in &tree.entries {
        action(entry.parameter).with_context(|| format!("`{}`", entry.name))?;
    }
    Ok(())
}

/// The parameters and the persistent buffers, each as `source` gives it.
fn snapshot(tree: &Listing<'_>, source: impl Fn(&Parameter) -> Result<Arc<dyn Source>>) -> Result<StateDict> {
    let mut dict = StateDict::new();
    for entry in tree.persistent() {
        let held = source(entry.parameter).with_context(|| format!("`{}`", entry.name))?;
        dict.insert_source(&entry.name, entry.parameter.stage().as_saved(held));
    }
    Ok(dict)
}

fn elements<'a>(entries: impl Iterator<Item = &'a Entry<'a>>) -> usize {
    entries.fold(0, |sum, entry| sum.saturating_add(entry.parameter.spec().shape.elements()))
}

fn set_frozen(tree: &Listing<'_>, pattern: &str, frozen: bool) -> Result<()> {
    let chosen = || tree.parameters().filter(|entry| entry.names().any(|name| covers(pattern, name)));
    let names = tree.parameters().flat_map(|entry| entry.names());
    ensure!(chosen().next().is_some(), "no parameter matches `{pattern}`{}", suggestion(pattern, names));
    for entry in chosen() {
        entry.parameter.set_frozen(frozen);
    }
    Ok(())
}

/// The methods that every [`Module`] has. Names are dotted paths, in registration order; a shared tensor is
/// listed once, under its first name, and is found under any.
///
/// It is implemented for every module, and can't be by hand.
///
/// ```
/// use mila::nn::{InitSpec, LoadOptions, Mlp, MlpConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mlp = Mlp::declare(MlpConfig::new(4, 8), &device)?;
/// assert_eq!((mlp.parameter_count(), mlp.resident_bytes()), (76, 0)); // declared, with no storage
///
/// mlp.init_weights(&InitSpec::new(1))?;
/// mlp.freeze("up")?;
/// assert_eq!(mlp.trainable_count(), 36);
///
/// let copy = Mlp::declare(MlpConfig::new(4, 8), &device)?;
/// copy.to(DType::BF16)?;
/// copy.load_state_dict(&mlp.state_dict()?, &LoadOptions::strict())?;
/// assert_eq!(copy.resident_bytes(), 2 * 76);
/// # Ok::<(), mila::Error>(())
/// ```
pub trait ModuleExt: Module {
    /// The cold phase: prepares for inputs up to a shape, for training unless the [`Build`] says otherwise.
    /// Every parameter and buffer must be bound. Building again is allowed, and gradients outlast it.
    fn build(&mut self, build: impl Into<Build>) -> Result<Plan> {
        build.into().run(self, true)
    }

    /// Plans as `build` does but allocates nothing, and needs no weights. The module is left unbuilt.
    fn estimate(&mut self, build: impl Into<Build>) -> Result<Plan> {
        build.into().run(self, false)
    }

    /// Each built operation, with the name of the module that holds it.
    fn operations(&self) -> Vec<(String, OperationInfo)> {
        Listing::of(self).operations.into_iter().map(|(name, info)| (name, info.clone())).collect()
    }

    /// The parameters, under their dotted names.
    fn named_parameters(&self, depth: Depth) -> Vec<(String, Parameter)> {
        list(self, depth, is_parameter)
    }

    /// The buffers, persistent or not.
    fn named_buffers(&self, depth: Depth) -> Vec<(String, Parameter)> {
        list(self, depth, |entry| !is_parameter(entry))
    }

    /// The children. A clone of an earlier one, which shares all its tensors, is that child again.
    fn named_children(&self, depth: Depth) -> Vec<(String, &dyn Module)> {
        let children = Listing::of(self).children.into_iter();
        let listed = children.filter(|child| !child.repeated && (depth == Depth::All || child.depth == 0));
        listed.map(|child| (child.name, child.module)).collect()
    }

    /// A parameter by name.
    fn get_parameter(&self, name: &str) -> Result<Parameter> {
        find(self, name, true)
    }

    /// A buffer by name.
    fn get_buffer(&self, name: &str) -> Result<Parameter> {
        find(self, name, false)
    }

    /// A parameter's shape, dtype and device. No weights are read.
    fn parameter_spec(&self, name: &str) -> Result<ParameterSpec> {
        Ok(self.get_parameter(name)?.spec())
    }

    /// The number of elements in all parameters.
    fn parameter_count(&self) -> usize {
        elements(Listing::of(self).parameters())
    }

    /// The number of elements in the parameters that are not frozen.
    fn trainable_count(&self) -> usize {
        elements(Listing::of(self).trainable())
    }

    /// Keeps training from changing the parameters that `pattern` matches, and all within a module that it
    /// matches; `*` is any text. Build again, and make a new optimizer, afterwards.
    fn freeze(&self, pattern: &str) -> Result<()> {
        set_frozen(&Listing::of(self), pattern, true)
    }

    /// The reverse of `freeze`.
    fn unfreeze(&self, pattern: &str) -> Result<()> {
        set_frozen(&Listing::of(self), pattern, false)
    }

    /// Gives low-rank adapters to the linear layers that `config` names, and freezes all else. The adapters are
    /// unbound: call `init_weights` or load them, and build again. A failure changes nothing.
    ///
    /// ```
    /// use mila::nn::{Attention, AttentionConfig, InitSpec, LoraConfig};
    /// use mila::prelude::*;
    ///
    /// let device = mila::default_device()?;
    /// let attention = Attention::new(AttentionConfig::new(16, 4), &device)?;
    /// attention.add_adapters(&LoraConfig::new(2).with_targets(&["q_proj"]))?;
    /// attention.init_weights(&InitSpec::new(0))?;
    /// assert_eq!(attention.trainable_count(), 2 * (16 + 16));
    /// # Ok::<(), mila::Error>(())
    /// ```
    fn add_adapters(&self, config: &LoraConfig) -> Result<()> {
        lora::add(&Listing::of(self), config)
    }

    /// Like `stored_state_dict`, for the same tree without adapters: each is added into its layer's weight, in
    /// floats. A shared weight that has one is listed under each of its names.
    fn merged_state_dict(&self) -> Result<StateDict> {
        lora::merge(&Listing::of(self), self.stored_state_dict()?)
    }

    /// The memory that parameters and buffers take now.
    fn resident_bytes(&self) -> usize {
        Listing::of(self).entries.iter().map(|entry| entry.parameter.resident_bytes()).sum()
    }

    /// Frees a parameter's value and gradient. It stays in the tree, unbound.
    fn release_parameter(&self, name: &str) -> Result<()> {
        self.get_parameter(name)?.release();
        Ok(())
    }

    /// Frees a buffer's value. It stays in the tree, unbound.
    fn release_buffer(&self, name: &str) -> Result<()> {
        self.get_buffer(name)?.release();
        Ok(())
    }

    /// Fills the unbound parameters and buffers. A bad spec names the one at fault, and changes nothing.
    fn init_weights(&self, spec: &InitSpec) -> Result<()> {
        spec.apply(&Listing::of(self))
    }

    /// Sets every gradient to zero. An optimizer's step does so by itself.
    fn clear_gradients(&self) -> Result<()> {
        for_each_tensor(&Listing::of(self), |parameter| {
            if parameter.grad().is_some() { parameter.grad_mut()?.clear() } else { Ok(()) }
        })
    }

    /// A snapshot of the parameters and the persistent buffers.
    fn state_dict(&self) -> Result<StateDict> {
        snapshot(&Listing::of(self), Parameter::snapshot)
    }

    /// Like `state_dict`, with each tensor in the storage format of the quantization profile: what to save for
    /// inference. The f32 master weights that are being trained stay as they are.
    fn stored_state_dict(&self) -> Result<StateDict> {
        snapshot(&Listing::of(self), |parameter| parameter.stage().stored())
    }

    /// Gives the tree a quantization profile in place of any that it had. Build again afterwards. Weights are
    /// quantized when they are packed; before that, and in training, they keep their own dtype.
    ///
    /// ```
    /// use mila::nn::{Formats, Linear, LinearConfig, QuantizationProfile};
    /// use mila::{Format, prelude::*};
    ///
    /// let linear = Linear::new(LinearConfig::new(256, 64), &mila::default_device()?)?;
    /// let dense = linear.resident_bytes();
    /// linear.quantize(&QuantizationProfile::new(Formats::weights(Format::INT4)))?;
    /// linear.pack_weights()?;
    /// assert!(linear.resident_bytes() < dense / 6);
    /// # Ok::<(), mila::Error>(())
    /// ```
    fn quantize(&self, profile: &QuantizationProfile) -> Result<()> {
        profile.apply(&Listing::of(self))
    }

    /// Binds each parameter and buffer to its entry, on its own device and in its own dtype.
    /// A failure changes nothing.
    fn load_state_dict(&self, dict: &StateDict, options: &LoadOptions) -> Result<()> {
        options.apply(&Listing::of(self), dict)
    }

    /// Sets the parameters, in order, from row-major slices: for a Linear, the weight and then the bias.
    fn set_weights<T: Element>(&self, values: &[&[T]]) -> Result<()> {
        slices::set(self, self.named_parameters(Depth::All), values)
    }

    /// Sets the parameters from one list of slices for each layer that has parameters of its own, in order.
    fn load_weight_list<T: Element>(&self, layers: &[&[&[T]]]) -> Result<()> {
        slices::set_by_layer(self, layers)
    }

    /// Moves every parameter and buffer to a `&Device`, a `DType` or both. A refusal names the one at fault, and
    /// changes nothing. Build again afterwards.
    fn to(&self, target: impl Into<CastTarget>) -> Result<()> {
        target.into().apply(self)
    }

    /// Packs every weight now, rather than at the first inference.
    fn pack_weights(&self) -> Result<()> {
        let tree = Listing::of(self);
        memory::ensure_evicted_fit(&tree, true)?;
        for_each_tensor(&tree, Parameter::packed)
    }

    /// Frees the weights that a file still holds unchanged, and gives the bytes freed. They come back when used.
    fn evict_weights(&self) -> usize {
        Listing::of(self).entries.iter().map(|entry| entry.parameter.evict()).sum()
    }

    /// Reads evicted weights back now, rather than at their next use.
    fn prefetch_weights(&self) -> Result<()> {
        let tree = Listing::of(self);
        memory::ensure_evicted_fit(&tree, false)?;
        for_each_tensor(&tree, |parameter| if parameter.is_bound() { parameter.restore() } else { Ok(()) })
    }
}

impl<M: Module + ?Sized> ModuleExt for M {}
