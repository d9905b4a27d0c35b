//! Common functions of each element that are made of other steps.

use anyhow::Result;

use super::{LazyTensor, Term};

/// Activation functions and the like. At a kink, the gradient is PyTorch's.
impl LazyTensor {
    /// `1 / sqrt(x)`
    pub fn rsqrt(&self) -> Result<Self> {
        1.0 / self.sqrt()
    }

    /// `low` where it is below that, and then `high` where it is above that.
    pub fn clamp(&self, low: impl Into<Term>, high: impl Into<Term>) -> Result<Self> {
        let low = low.into();
        let high = high.into();
        let raised = self.lt(low.clone())?.where_(low, self)?;
        raised.gt(high.clone())?.where_(high, raised)
    }

    /// `max(x, 0)`
    pub fn relu(&self) -> Result<Self> {
        self.le(0)?.where_(0, self)
    }

    /// `x * sigmoid(x)`
    pub fn silu(&self) -> Result<Self> {
        self * self.sigmoid()
    }

    /// `x * normal_cdf(x)`: the exact GELU.
    pub fn gelu(&self) -> Result<Self> {
        self * self.normal_cdf()
    }

    /// `ln(1 + e^x)`, which does not overflow.
    pub fn softplus(&self) -> Result<Self> {
        self.maximum(0)? + (-self.abs()).exp().ln_1p()
    }
}
