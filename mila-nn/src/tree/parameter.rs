//! The handle through which modules hold, share and use a parameter or a buffer.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mila_core::lazy::tracing::is_recording;
use mila_core::quantize::{Format, Layout};
use mila_core::{DType, Device, Packed, Shape, Tensor, Weights};
use parking_lot::{MappedMutexGuard, MappedRwLockWriteGuard, Mutex, MutexGuard, RwLock, RwLockWriteGuard};

use super::filing::Filing;
use super::value::{Usage, Value};
use super::{Formats, Init, ParameterSpec, Source};

struct Shared {
    value: RwLock<Value>,
    grad: Mutex<Option<Tensor>>,
}

const IN_FORMULA: &str =
    "a formula that reads a parameter's value would never see it change, or train it; use `trace.parameter`";

/// A handle to a parameter or a buffer. Clones share its value and its gradient: that is how weights are tied.
///
/// It starts unbound, which means that it has no value and takes no memory. Once bound, its value is in memory, dense
/// or packed but never both, or is evicted and comes back from its file on the next use.
#[derive(Clone)]
pub struct Parameter(Arc<Shared>);

/// Declaring and inspecting.
impl Parameter {
    /// An unbound f32 parameter, which `init_weights` fills with `init`.
    pub fn new(shape: impl Into<Shape>, init: Init, device: &Device) -> Self {
        Self::of_dtype(shape, DType::F32, init, device)
    }

    /// An unbound parameter of any dtype.
    pub fn of_dtype(shape: impl Into<Shape>, dtype: DType, init: Init, device: &Device) -> Self {
        let spec = ParameterSpec { shape: shape.into(), dtype, device: device.clone() };
        Self(Arc::new(Shared { value: RwLock::new(Value::new(spec, init)), grad: Mutex::new(None) }))
    }

    /// Has `pack` make the form that inference uses. It runs once for each value, on one thread.
    pub fn set_packing<P: Packed>(&self, pack: impl Fn(&Tensor) -> Result<P> + Send + Sync + 'static) {
        self.0.value.write().set_packer(Arc::new(move |dense| Ok(Some(Arc::new(pack(dense)?)))));
    }

    /// Puts the parameter of a traced layer under quantization profiles: a vector as a bias, and else as the weight
    /// of [`Trace::project`](crate::Trace::project).
    pub fn quantizable(self) -> Self {
        let usage = if self.spec().shape.len() > 1 { Usage::Weight } else { Usage::Bias };
        self.used_as(usage)
    }

    /// Has state dicts hold a stack of matrices under another `shape`, with each matrix `transposed` or not. That
    /// lets a weight be matrices here, and have PyTorch's layout in files.
    pub fn saved_as(self, shape: impl Into<Shape>, transposed: bool) -> Result<Self> {
        let filing = Filing::new(self.spec().shape, shape.into(), transposed)?;
        self.0.value.write().filing = Some(filing);
        Ok(self)
    }

    /// Its shape in a state dict.
    pub(crate) fn saved_shape(&self) -> Shape {
        let value = self.0.value.read();
        value.filing.map_or(value.spec.shape, |filing| filing.shape)
    }

    pub(crate) fn mark_as_statistic(&self) {
        self.0.value.write().is_statistic = true;
    }

    /// Whether it is a buffer that a traced layer updates in training, such as a running mean.
    #[doc(hidden)]
    pub fn is_statistic(&self) -> bool {
        self.0.value.read().is_statistic
    }

    /// Marks the parameter as matrices for matmuls, which the device packs.
    pub(crate) fn for_matmuls(self) -> Self {
        self.0.value.write().set_packer(Arc::new(|dense| dense.device().backend().pack(dense)));
        self
    }

    /// Sets the parameter's role, by which a quantization profile chooses its formats.
    pub(crate) fn used_as(self, usage: Usage) -> Self {
        self.0.value.write().usage = usage;
        self
    }

    pub(crate) fn usage(&self) -> Usage {
        self.0.value.read().usage
    }

    /// The formats that the tree's quantization profile gives this parameter.
    pub fn formats(&self) -> Formats {
        self.0.value.read().formats
    }

    /// The shape, dtype and device.
    pub fn spec(&self) -> ParameterSpec {
        self.0.value.read().spec.clone()
    }

    /// Whether the parameter has a value, resident or not.
    pub fn is_bound(&self) -> bool {
        let state = self.0.value.read();
        state.resident.is_some() || state.source.is_some()
    }

    /// Whether the resident form is a packed one.
    pub fn is_packed(&self) -> bool {
        matches!(self.0.value.read().resident, Some(Weights::Packed(_)))
    }

    /// The memory that the value takes now.
    pub fn resident_bytes(&self) -> usize {
        let state = self.0.value.read();
        state.resident.as_ref().map_or(0, Weights::bytes)
            + state.rounded.as_ref().map_or(0, |copy| copy.tensor.bytes())
    }

    /// The memory that the value will take when it comes back from its file: none, unless it is evicted.
    #[doc(hidden)]
    pub fn evicted_bytes(&self) -> usize {
        if self.is_bound() && self.resident_bytes() == 0 { self.stored_bytes() } else { 0 }
    }

    /// The format that the profile holds it in, unless that is its own dtype.
    pub fn storage(&self) -> Option<Format> {
        self.0.value.read().storage()
    }

    /// Makes a float storage format the parameter's own dtype, for a model that will not be trained.
    #[doc(hidden)]
    pub fn adopt_float_storage(&self) -> Result<()> {
        let Some(Format::Float(dtype)) = self.storage() else { return Ok(()) };
        self.set_dtype(dtype)
    }

    /// Converts it alone to another float type. It must have no gradient.
    #[doc(hidden)]
    pub fn set_dtype(&self, dtype: DType) -> Result<()> {
        let mut value = self.stage();
        value.convert(ParameterSpec { dtype, ..self.spec() })?;
        self.commit(value);
        Ok(())
    }

    /// The memory that the value takes in its storage format, or else in its dtype.
    pub fn stored_bytes(&self) -> usize {
        let value = self.0.value.read();
        value.stored_bytes(value.blocks())
    }

    /// The layout of the codes that inference holds it as, if it is quantized.
    #[doc(hidden)]
    pub fn code_layout(&self) -> Option<Layout> {
        let value = self.0.value.read();
        value.blocks().or_else(|| Layout::new(value.integers()?.bits(), value.spec.shape.width()).ok())
    }

    /// Whether both are handles to one parameter.
    pub fn is_same(&self, other: &Parameter) -> bool {
        self.id() == other.id()
    }

    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

/// Reading and writing the value.
impl Parameter {
    /// Gives the parameter a value of its shape, converted to its dtype and device.
    pub fn bind(&self, value: Tensor) -> Result<()> {
        self.0.value.write().bind(Arc::new(value))
    }

    /// Makes the parameter unbound again, and frees its value and gradient.
    pub fn release(&self) {
        let mut state = self.0.value.write();
        state.source = None;
        state.resident = None;
        state.rounded = None;
        drop(state);
        *self.0.grad.lock() = None;
    }

    /// A copy of the value, which leaves the resident form as it is.
    pub fn to_tensor(&self) -> Result<Tensor> {
        ensure!(!is_recording(), IN_FORMULA);
        self.snapshot()?.read()
    }

    /// The dense value, for training. A packed one is unpacked for good.
    pub fn dense(&self) -> Result<Tensor> {
        ensure!(!is_recording(), IN_FORMULA);
        if let Some(Weights::Dense(dense)) = &self.0.value.read().resident {
            return Ok(dense.clone());
        }
        self.0.value.write().unpack().cloned()
    }

    /// The dense value as layers see it: rounded to its storage format, if it has one.
    pub(crate) fn rounded(&self) -> Result<Tensor> {
        match self.storage() {
            Some(format) => self.0.value.write().rounded(format),
            None => self.dense(),
        }
    }

    /// The value in its fastest form, for inference. The first call packs it; or quantizes it, unless it is a
    /// master weight that is being trained.
    pub fn packed(&self) -> Result<Weights> {
        let state = self.0.value.read();
        let is_master = || self.0.grad.try_lock().is_none_or(|grad| grad.is_some());
        let needs_copy = state.storage().is_some() && (state.integers().is_none() || is_master());
        if let Value { resident: Some(weights), pack_tried: true, .. } = &*state
            && !needs_copy
        {
            return Ok(weights.clone());
        }
        drop(state);
        if needs_copy { self.rounded().map(Weights::Dense) } else { self.0.value.write().pack().cloned() }
    }

    /// The value as layers see it, in whichever form costs nothing more.
    pub(crate) fn resident(&self) -> Result<Weights> {
        if self.storage().is_some() {
            return self.packed();
        }
        if let Some(weights) = &self.0.value.read().resident {
            return Ok(weights.clone());
        }
        self.0.value.write().restore().cloned()
    }

    /// Reads an evicted value back.
    pub(crate) fn restore(&self) -> Result<()> {
        // Packed at once, such weights are never all dense together.
        if self.trains_packed() {
            self.packed()?;
        } else {
            self.0.value.write().restore()?;
        }
        Ok(())
    }

    /// Changes the value in place. It is then no longer backed by a file. `change` must not use this parameter.
    pub fn update<R>(&self, change: impl FnOnce(&mut Tensor) -> Result<R>) -> Result<R> {
        let spec = self.spec();
        let mut value = self.lend()?;
        let result = change(&mut value);
        if (value.shape(), value.dtype(), value.device()) != (spec.shape, spec.dtype, &spec.device) {
            drop(value);
            self.release();
            bail!(
                "an update changed the parameter's shape, dtype or device, so the parameter is now unbound"
            );
        }
        result
    }

    /// Locks the dense value for writing.
    pub(crate) fn lend(&self) -> Result<Lent<'_>> {
        let mut state = self.0.value.write();
        state.unpack()?;
        // Eviction would bring the old value back.
        state.source = None;
        if let Some(copy) = &mut state.rounded {
            copy.is_current = false;
        }
        RwLockWriteGuard::try_map(state, |state| state.unpack().ok())
            .ok()
            .context("the value can't be unpacked")
    }

    /// Frees the resident value if a file holds it too, and gives the bytes freed.
    pub(crate) fn evict(&self) -> usize {
        let bytes = self.resident_bytes();
        let mut state = self.0.value.write();
        if state.source.is_none() {
            return 0;
        }
        state.resident = None;
        state.rounded = None;
        bytes
    }

    /// The value as it is now, without copying or reading it.
    pub(crate) fn snapshot(&self) -> Result<Arc<dyn Source>> {
        self.0.value.read().snapshot()
    }

    /// A copy of the state, to change and then `commit`, so that a failure in between changes nothing.
    pub(crate) fn stage(&self) -> Value {
        self.0.value.read().clone()
    }

    pub(crate) fn commit(&self, state: Value) {
        *self.0.value.write() = state;
    }
}

/// A dense value, locked for writing.
pub(crate) type Lent<'a> = MappedRwLockWriteGuard<'a, Tensor>;

/// The gradient, which exists once the module has been built for training.
impl Parameter {
    /// A snapshot of the gradient.
    pub fn grad(&self) -> Option<Tensor> {
        self.0.grad.lock().clone()
    }

    /// The gradient, to add to.
    pub fn grad_mut(&self) -> Result<GradGuard<'_>> {
        ensure!(
            !self.is_frozen(),
            "it is frozen, so it has no gradient; unfreeze it, or use `grad_unless_frozen`"
        );
        // Waiting would hang if one operation were given the same parameter twice.
        let grad = self.0.grad.try_lock().context("the gradient is being written elsewhere")?;
        MutexGuard::try_map(grad, Option::as_mut)
            .ok()
            .map(GradGuard)
            .context("there is no gradient; build for training first")
    }

    /// Like [`grad_mut`](Self::grad_mut), for a layer that leaves out the gradient of what is frozen.
    pub fn grad_unless_frozen(&self) -> Result<Option<GradGuard<'_>>> {
        (!self.is_frozen()).then(|| self.grad_mut()).transpose()
    }

    /// Whether training leaves it as it is. It then has no gradient, and no state in an optimizer.
    pub fn is_frozen(&self) -> bool {
        self.0.value.read().frozen
    }

    /// Freezes it, which frees its gradient, or unfreezes it. Build again, and make a new optimizer, afterwards.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.value.write().frozen = frozen;
        if frozen {
            self.set_grad(None);
        }
    }

    /// Whether training uses the form that inference does, as a frozen weight of under 32 bits needs no master.
    #[doc(hidden)]
    pub fn trains_packed(&self) -> bool {
        let value = self.0.value.read();
        value.frozen
            && (value.integers().is_some() || value.blocks().is_some() || value.spec.dtype.bytes() < 4)
    }

    pub(crate) fn set_grad(&self, grad: Option<Tensor>) {
        *self.0.grad.lock() = grad;
    }
}

/// Exclusive access to a gradient.
#[derive(Debug)]
pub struct GradGuard<'a>(MappedMutexGuard<'a, Tensor>);

impl Deref for GradGuard<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl DerefMut for GradGuard<'_> {
    fn deref_mut(&mut self) -> &mut Tensor {
        &mut self.0
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ParameterSpec { shape, dtype, device } = self.spec();
        write!(f, "Parameter({dtype} {shape} on {device}{})", if self.is_bound() { "" } else { ", unbound" })
    }
}
