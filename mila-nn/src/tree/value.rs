//! The value of a parameter: a spec, a source on disk, and one resident form.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mila_core::{DType, Device, Packed, Shape, Tensor, Weights};

use super::filing::Filing;
use super::source::{Held, Origin};
use super::{Formats, Init, Source};

pub(super) const UNBOUND: &str = "the parameter is unbound; call `init_weights` or `load_state_dict` first";

/// What a parameter holds, known without reading it.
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

/// A parameter's role, by which a quantization profile chooses its formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    /// One that no profile applies to, such as a norm's gain.
    Other,
    /// The weights of a matmul.
    Weight,
    /// An embedding table, or the head.
    Table,
    /// The weight of an MoE router.
    Router,
    /// The bias of a `Linear`.
    Bias,
    /// A factor of a low-rank adapter, which stays in floats of 32 bits or more.
    Adapter,
}

type Packer = Arc<dyn Fn(&Tensor) -> Result<Option<Arc<dyn Packed>>> + Send + Sync>;

/// Everything about a parameter but its gradient. A change is made on a clone and then committed, so a failure
/// leaves the parameter as it was.
#[derive(Clone)]
pub(crate) struct Value {
    pub spec: ParameterSpec,
    pub init: Init,
    /// Gives exactly the current value, from disk. Any write drops it.
    pub source: Option<Arc<dyn Source>>,
    /// The value in memory, unless it is unbound or evicted.
    pub resident: Option<Weights>,
    pub packer: Option<Packer>,
    /// Whether the packer has run on the resident value. It may have left that dense.
    pub pack_tried: bool,
    pub usage: Usage,
    pub formats: Formats,
    /// Whether training leaves it as it is.
    pub frozen: bool,
    pub rounded: Option<Rounded>,
    /// How a state dict holds it, if not in its own shape.
    pub filing: Option<Filing>,
    /// Whether a forward pass in training changes it, as it does a running mean.
    pub is_statistic: bool,
}

/// A copy of a dense value, as its storage format rounds it.
#[derive(Clone)]
pub(crate) struct Rounded {
    pub tensor: Tensor,
    /// Whether the value is unchanged since this copy was made.
    pub is_current: bool,
}

impl Value {
    /// The state of an unbound parameter.
    pub fn new(spec: ParameterSpec, init: Init) -> Self {
        Self {
            spec,
            init,
            source: None,
            resident: None,
            packer: None,
            pack_tried: false,
            usage: Usage::Other,
            formats: Formats::default(),
            frozen: false,
            rounded: None,
            filing: None,
            is_statistic: false,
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

    /// The value of `held` in memory: as codes, if it has those that this parameter wants.
    fn load(&self, held: &dyn Source) -> Result<Weights> {
        let device = &self.spec.device;
        match held.code_layout().filter(|&layout| self.keeps(layout)) {
            Some(_) => device.backend().hold(&held.read_codes()?, device).map(Weights::Packed),
            None => held.read().map(Weights::Dense),
        }
    }

    /// Takes `source` as the value. One on disk is not read yet.
    pub fn bind(&mut self, source: Arc<dyn Source>) -> Result<()> {
        let source = self.as_held(source);
        let expected = self.spec.shape;
        let got = source.shape();
        ensure!(expected == got, "expected a value of shape {expected}, got {got}");
        let held = Held { spec: self.spec.clone(), from: Origin::Source(source) };
        if held.is_on_disk() {
            self.resident = None;
            self.source = Some(Arc::new(held));
        } else {
            self.resident = Some(self.load(&held)?);
            self.source = None;
        }
        self.pack_tried = false;
        self.rounded = None;
        Ok(())
    }

    /// The resident value, restored if it was evicted.
    pub fn restore(&mut self) -> Result<&mut Weights> {
        if let (None, Some(source)) = (&self.resident, &self.source) {
            self.resident = Some(self.load(&**source)?);
            self.pack_tried = false;
        }
        self.resident.as_mut().context(UNBOUND)
    }

    /// Sets how the value is packed. That applies to the present value too, even one that is packed already.
    pub fn set_packer(&mut self, packer: Packer) {
        self.packer = Some(packer);
        self.pack_tried = false;
    }

    /// Puts the resident value in its form for inference: quantized, packed, or else left dense.
    pub fn pack(&mut self) -> Result<&mut Weights> {
        if self.integers().is_some() || self.blocks().is_some() {
            self.quantize()?;
        } else if let Some(packer) = self
            .packer
            .clone()
            .filter(|_| self.storage().is_none() && !(self.pack_tried && self.resident.is_some()))
        {
            self.resident = packer(self.unpack()?)?.map(Weights::Packed).or(self.resident.take());
        }
        self.restore()?;
        self.pack_tried = true;
        self.restore()
    }

    /// Makes the resident value dense.
    pub fn unpack(&mut self) -> Result<&mut Tensor> {
        self.pack_tried = false;
        if self.source.is_some()
            && self.resident.as_ref().is_some_and(|weights| weights.code_layout().is_some())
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
            self.resident = Some(self.load(&Held { spec: spec.clone(), from: Origin::Resident(weights) })?);
        }
        self.source = self
            .source
            .take()
            .map(|source| Arc::new(Held { spec: spec.clone(), from: Origin::Source(source) }) as _);
        self.pack_tried = false;
        Ok(())
    }
}
