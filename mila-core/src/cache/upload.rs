//! Indices on the device, and the host's staging buffer for them.

use anyhow::Result;

use crate::{DType, Device, Tensor};

pub(super) struct Upload {
    pub host: Vec<i32>,
    pub device: Tensor,
}

impl Upload {
    pub fn new(device: &Device) -> Result<Self> {
        const INITIAL_CAPACITY: usize = 1024;
        Ok(Self {
            host: Vec::with_capacity(INITIAL_CAPACITY),
            device: Tensor::zeros([INITIAL_CAPACITY], DType::I32, device)?,
        })
    }

    /// Moves what is staged to the device, as rows of this `width`.
    pub fn send(&mut self, width: usize) -> Result<()> {
        let shape = [self.host.len() / width, width];
        if self.host.len() * size_of::<i32>() > self.device.capacity() {
            self.device = Tensor::zeros([self.host.capacity()], DType::I32, self.device.device())?;
        }
        self.device.fit(shape)?;
        self.device.write(&self.host)?;
        self.host.clear();
        Ok(())
    }
}
