//! Moving a tree to another device or dtype, all or nothing.

use anyhow::{Context, Result, bail, ensure};
use mila_core::{DType, Device};

use super::{Listing, Module, ParameterSpec, Usage};

/// Where [`to`](crate::ModuleExt::to) takes a tree: a `&Device`, a `DType`, or the pair.
#[derive(Clone, Debug)]
pub struct CastTarget {
    device: Option<Device>,
    dtype: Option<DType>,
}

impl From<&Device> for CastTarget {
    fn from(device: &Device) -> Self {
        Self { device: Some(device.clone()), dtype: None }
    }
}

impl From<DType> for CastTarget {
    fn from(dtype: DType) -> Self {
        Self { device: None, dtype: Some(dtype) }
    }
}

impl From<(&Device, DType)> for CastTarget {
    fn from((device, dtype): (&Device, DType)) -> Self {
        Self { device: Some(device.clone()), dtype: Some(dtype) }
    }
}

impl CastTarget {
    pub(super) fn apply(&self, root: &(impl Module + ?Sized)) -> Result<()> {
        let tree = Listing::of(root);
        let device = self.device.as_ref();
        root.check_cast(device, self.dtype).with_context(|| format!("`{}` refuses the cast", root.kind()))?;
        for child in &tree.children {
            child
                .module
                .check_cast(device, self.dtype)
                .with_context(|| format!("`{}` refuses the cast", child.name))?;
        }
        let mut staged = Vec::new();
        for entry in &tree.entries {
            let mut value = entry.parameter.stage();
            // Integer buffers keep their type.
            let dtype = self.dtype.filter(|_| value.spec.dtype.is_float()).unwrap_or(value.spec.dtype);
            let keeps_kind = dtype.is_float() == value.spec.dtype.is_float();
            ensure!(keeps_kind, "`{}` can't become {dtype}; use f64, f32, bf16 or f16", entry.name);
            // Adapters are small, and their changes smaller than 16 bits can hold.
            let dtype = if value.usage == Usage::Adapter && dtype.bytes() < 4 { DType::F32 } else { dtype };
            if let Some(integers) =
                value.integers().filter(|_| dtype != value.spec.dtype && entry.parameter.is_bound())
            {
                bail!(
                    "`{}` is quantized to int{}, so it can't become {dtype}; clear the profile first",
                    entry.name,
                    integers.bits()
                );
            }
            let spec =
                ParameterSpec { dtype, device: device.unwrap_or(&value.spec.device).clone(), ..value.spec };
            if spec != value.spec {
                let grad = entry.parameter.grad().map(|grad| grad.to(&spec.device, dtype)).transpose();
                let grad = value
                    .convert(spec)
                    .and(grad)
                    .with_context(|| format!("can't convert `{}`", entry.name))?;
                staged.push((entry.parameter, value, grad));
            }
        }
        for (parameter, value, grad) in staged {
            parameter.commit(value);
            parameter.set_grad(grad);
        }
        Ok(())
    }
}
