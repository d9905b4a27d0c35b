//! The value of a slot: a spec, a source on disk, and one resident form.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mila_core::{DType, Device, Packed, Shape, Tensor, Weights};

use super::source::{Held, Origin};
use super::{Init, Source};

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
}

impl Value {
    /// Takes `source` as the value. One on disk is not read yet.
    pub fn bind(&mut self, source: Arc<dyn Source>) -> Result<()> {
        let (expected, got) = (self.spec.shape, source.shape());
        ensure!(expected == got, "expected a value of shape {expected}, got {got}");
        let held = Held { spec: self.spec.clone(), from: Origin::Source(source) };
        (self.resident, self.source) = if held.is_on_disk() {
            (None, Some(Arc::new(held) as _))
        } else {
            (Some(Weights::Dense(held.read()?)), None)
        };
        self.offered = false;
        Ok(())
    }

    /// The resident value, restored if it was evicted.
    pub fn restore(&mut self) -> Result<&mut Weights> {
        if let (None, Some(source)) = (&self.resident, &self.source) {
            (self.resident, self.offered) = (Some(Weights::Dense(source.read()?)), false);
        }
        self.resident.as_mut().context(UNBOUND)
    }

    /// It applies to the present value too, even one that is packed already.
    pub fn set_packer(&mut self, packer: Packer) {
        (self.packer, self.offered) = (Some(packer), false);
    }

    pub fn pack(&mut self) -> Result<&mut Weights> {
        self.restore()?;
        if let Some(packer) = self.packer.clone().filter(|_| !self.offered) {
            self.resident = packer(self.unpack()?)?.map(Weights::Packed).or(self.resident.take());
        }
        self.offered = true;
        self.restore()
    }

    pub fn unpack(&mut self) -> Result<&mut Tensor> {
        self.offered = false;
        let weights = self.restore()?;
        if !matches!(weights, Weights::Dense(_)) {
            *weights = Weights::Dense(weights.to_tensor()?);
        }
        let Weights::Dense(dense) = weights else { bail!("the value can't be unpacked") };
        Ok(dense)
    }

    /// Converts the value. The source is wrapped rather than kept, so that it rounds as the value did.
    pub fn convert(&mut self, spec: ParameterSpec) -> Result<()> {
        if let Some(weights) = self.resident.take() {
            self.resident =
                Some(Weights::Dense(Held { spec: spec.clone(), from: Origin::Resident(weights) }.read()?));
        }
        self.source = self
            .source
            .take()
            .map(|source| Arc::new(Held { spec: spec.clone(), from: Origin::Source(source) }) as _);
        (self.spec, self.offered) = (spec, false);
        Ok(())
    }
}
