//! The value of a slot: a spec, a source on disk, and one resident form.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mila_core::{DType, Device, Packed, Shape, Tensor, Weights};

use super::source::{Held, Origin};
use super::{Formats, Init, Source};

pub(super) const UNBOUND: &str = "the slot is unbound; call `init_weights` or `load_state_dict` first";

/// What a slot holds, known without reading it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// The dimensions.
    pub shape: Shape,
    /// The type that values are stored in.
    pub dtype: DType,
    /// Where values are kept.
    pub device: Device,
}

impl ParameterSpec {
    /// The bytes of the dense value.
    pub fn bytes(&self) -> usize {
        self.shape.elements().saturating_mul(self.dtype.bytes())
    }
}

/// What a slot is to a quantization profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    /// Nothing.
    Other,
    /// Matrices for products.
    Weight,
    /// An embedding, or the head.
    Table,
    Router,
    /// A Linear's.
    Bias,
    /// A factor of a low-rank adapter, which stays in floats of 32 bits or more.
    Adapter,
}

type Packer = Arc<dyn Fn(&Tensor) -> Result<Option<Arc<dyn Packed>>> + Send + Sync>;

/// Everything about a slot but its gradient. A change is made on a clone and then committed, so a failure
/// leaves the slot as it was.
#[derive(Clone)]
pub(crate) struct Value {
    pub spec: ParameterSpec,
    pub init: Init,
    /// Gives exactly the current value, from disk. Any write drops it.
    pub source: Option<Arc<dyn Source>>,
    pub resident: Option<Weights>,
    pub packer: Option<Packer>,
    /// Whether the resident value has been offered to the packer.
    pub offered: bool,
    pub usage: Usage,
    pub formats: Formats,
    /// Whether training leaves it as it is.
    pub frozen: bool,
    /// The value as its storage format rounds it, and whether that is up to date.
    pub rounded: Option<(Tensor, bool)>,
}

impl Value {
    /// Unbound.
    pub fn new(spec: ParameterSpec, init: Init) -> Self {
        let usage = Usage::Other;
        let formats = Formats::default();
        Self {
            spec,
            init,
            source: None,
            resident: None,
            packer: None,
            offered: false,
            usage,
            formats,
            frozen: false,
            rounded: None,
        }
    }

    /// The value as it is now, without copying or reading it.
    pub fn snapshot(&self) -> Result<Arc<dyn Source>> {
        match (&self.resident, &self.source) {
            (Some(weights), _) => {
                Ok(Arc::new(Held { spec: self.spec.clone(), from: Origin::Resident(weights.clone()) }))
            }
            (None, Some(source)) => Ok(source.clone()),
            (None, None) => bail!(UNBOUND),
        }
    }

    /// The value of `held` in memory: as codes, if it has those that this slot wants.
    fn take_in(&self, held: &dyn Source) -> Result<Weights> {
        let device = &self.spec.device;
        match self.integers().filter(|integers| Some(integers.bits()) == held.code_bits()) {
            Some(_) => device.backend().hold(&held.read_codes()?, device).map(Weights::Packed),
            None => held.read().map(Weights::Dense),
        }
    }

    /// Takes `source` as the value. One on disk is not read yet.
    pub fn bind(&mut self, source: Arc<dyn Source>) -> Result<()> {
        let expected = self.spec.shape;
        let got = source.shape();
        ensure!(expected == got, "expected a value of shape {expected}, got {got}");
        let held = Held { spec: self.spec.clone(), from: Origin::Source(source) };
        (self.resident, self.source) = if held.is_on_disk() {
            (None, Some(Arc::new(held) as _))
        } else {
            (Some(self.take_in(&held)?), None)
        };
        self.offered = false;
        self.rounded = None;
        Ok(())
    }

    /// The resident value, restored if it was evicted.
    pub fn restore(&mut self) -> Result<&mut Weights> {
        if let (None, Some(source)) = (&self.resident, &self.source) {
            self.resident = Some(self.take_in(&**source)?);
            self.offered = false;
        }
        self.resident.as_mut().context(UNBOUND)
    }

    /// It applies to the present value too, even one that is packed already.
    pub fn set_packer(&mut self, packer: Packer) {
        self.packer = Some(packer);
        self.offered = false;
    }

    pub fn pack(&mut self) -> Result<&mut Weights> {
        if self.integers().is_some() {
            self.quantize()?;
        } else if let Some(packer) = self
            .packer
            .clone()
            .filter(|_| self.storage().is_none() && !(self.offered && self.resident.is_some()))
        {
            self.resident = packer(self.unpack()?)?.map(Weights::Packed).or(self.resident.take());
        }
        self.restore()?;
        self.offered = true;
        self.restore()
    }

    pub fn unpack(&mut self) -> Result<&mut Tensor> {
        self.offered = false;
        if self.source.is_some()
            && self.resident.as_ref().is_some_and(|weights| weights.code_bits().is_some())
        {
            // The file may have it as it was before it was rounded.
            self.resident = None;
        }
        let weights = self.restore()?;
        if !matches!(weights, Weights::Dense(_)) {
            *weights = Weights::Dense(weights.to_tensor()?);
        }
        let Weights::Dense(dense) = weights else { bail!("the value can't be unpacked") };
        Ok(dense)
    }

    /// Converts the value. The source is wrapped rather than kept, so that it rounds as the value did.
    pub fn convert(&mut self, spec: ParameterSpec) -> Result<()> {
        self.spec = spec.clone();
        self.rounded = None;
        if let Some(weights) = self.resident.take() {
            self.resident =
                Some(self.take_in(&Held { spec: spec.clone(), from: Origin::Resident(weights) })?);
        }
        self.source = self
            .source
            .take()
            .map(|source| Arc::new(Held { spec: spec.clone(), from: Origin::Source(source) }) as _);
        self.offered = false;
        Ok(())
    }
}
